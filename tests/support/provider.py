"""A stand-in for OpenAI's chat completions and Anthropic's messages, on loopback.

    with Provider() as provider:
        provider.queue(Reply(tool_calls=[ToolCall("refund", {"order": 7})]), "Done")
        provider.respond = lambda request: f"{len(request['messages'])} seen"  # queue empty
        provider.chat_openai().invoke("Hi")  # or chat_anthropic(), llamaindex_openai()
        provider.requests[-1]["messages"]

With nothing queued and no `respond`, the reply is "OK". A broken tool sequence gets a 400, as from
the real services; its reason is added to `provider.rejections`, and it uses up no reply.
"""

import json
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import wire_anthropic, wire_openai
from tests.support.replies import Reply, ToolCall

__all__ = ["Provider", "Reply", "ToolCall"]

WIRE_FORMATS = {"/v1/chat/completions": wire_openai, "/v1/messages": wire_anthropic}


class Provider:
    def __init__(self):
        self.requests = []
        self.rejections = []
        self.respond = lambda request: "OK"
        self._queue = deque()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.anthropic_url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def queue(self, *replies):
        self._queue.extend(replies)

    def next_reply(self, request):
        try:
            reply = self._queue.popleft()
        except IndexError:
            reply = self.respond(request)
        return Reply(reply) if isinstance(reply, str) else reply

    def chat_openai(self, **options):
        from langchain_openai import ChatOpenAI

        defaults = {"model": "gpt-4o-mini", "stream_usage": True, "max_retries": 0}
        return ChatOpenAI(base_url=self.openai_url, api_key="test", **defaults | options)

    def chat_anthropic(self, **options):
        from langchain_anthropic import ChatAnthropic

        defaults = {"model": "claude-sonnet-4-5", "max_tokens": 2048, "max_retries": 0}
        return ChatAnthropic(base_url=self.anthropic_url, api_key="test", **defaults | options)

    def llamaindex_openai(self, **options):
        from llama_index.llms.openai import OpenAI

        defaults = {"model": "gpt-4o-mini", "max_retries": 0}
        return OpenAI(api_base=self.openai_url, api_key="test", **defaults | options)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        provider = self.server.provider
        wire = WIRE_FORMATS[self.path.partition("?")[0]]
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider.requests.append(request)
        if problem := wire.tool_sequence_problem(request["messages"]):
            provider.rejections.append(problem)
            error = {"type": "invalid_request_error", "message": problem}
            self._answer(400, "application/json", json.dumps({"type": "error", "error": error}))
        elif request.get("stream"):
            events = wire.stream(request, provider.next_reply(request))
            self._answer(200, "text/event-stream", "".join(f"{event}\n\n" for event in events))
        else:
            response = wire.response(request, provider.next_reply(request))
            self._answer(200, "application/json", json.dumps(response))

    def _answer(self, status, content_type, text):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
