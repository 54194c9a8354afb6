"""The stand-in provider's side of Anthropic's messages API."""

import json
from itertools import groupby

from tests.support.replies import new_id, pieces


def tool_sequence_problem(messages):
    unanswered = []
    # Consecutive messages of one role count as one turn.
    for _, turn in groupby(messages, key=lambda message: message["role"]):
        blocks = [block for message in turn for block in _request_blocks(message["content"])]
        for block in blocks:
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in unanswered:
                    return f"tool_result {block['tool_use_id']} is without its call"
                unanswered.remove(block["tool_use_id"])
            elif unanswered:
                break
        if unanswered:
            break
        unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
    return f"tool calls {unanswered} are not directly followed by results" if unanswered else None


def response(request, reply):
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [block for block, _, _ in _reply_blocks(reply)],
        "stop_reason": "tool_use" if reply.tool_calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def stream(request, reply):
    message = response(request, reply)
    opening = {"content": [], "stop_reason": None, "usage": message["usage"] | {"output_tokens": 0}}
    yield _event("message_start", message=message | opening)
    for index, (block, emptied, deltas) in enumerate(_reply_blocks(reply)):
        yield _event("content_block_start", index=index, content_block=block | emptied)
        for delta in deltas:
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    ending = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield _event("message_delta", delta=ending, usage=message["usage"])
    yield _event("message_stop")


def _request_blocks(content):
    return [{"type": "text"}] if isinstance(content, str) else content


def _reply_blocks(reply):
    """Each block, the fields that are empty when its stream opens, and the deltas to fill them."""
    if reply.thinking:
        block = {"type": "thinking", "thinking": reply.thinking, "signature": reply.signature}
        deltas = _deltas("thinking_delta", "thinking", reply.thinking)
        signature = {"type": "signature_delta", "signature": reply.signature}
        yield block, {"thinking": "", "signature": ""}, [*deltas, signature]
    if reply.text:
        block = {"type": "text", "text": reply.text}
        yield block, {"text": ""}, _deltas("text_delta", "text", reply.text)
    for call in reply.tool_calls:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        deltas = _deltas("input_json_delta", "partial_json", json.dumps(call.arguments))
        yield block, {"input": {}}, deltas


def _deltas(kind, field, text):
    return [{"type": kind, field: piece} for piece in pieces(text)]


def _event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}"
