"""A scripted chat model, and agents built on it."""

from typing import Any
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from chatkeep_langchain import ChatkeepSaver


def obey(messages):
    """Calls a tool for each `name:argument` that the user wrote, and otherwise echoes."""
    last = messages[-1]
    if isinstance(last, ToolMessage):
        return AIMessage(f"result: {last.text}")
    words = [word.split(":") for word in last.text.split() if ":" in word]
    calls = [{"name": n, "args": {"order": int(a)}, "id": f"call-{uuid4()}"} for n, a in words]
    return AIMessage("", tool_calls=calls) if calls else AIMessage(f"re {last.text}")


class Scripted(BaseChatModel):
    script: Any = obey
    prompts: Any = None

    def model_post_init(self, context):
        self.prompts = []

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.prompts.append(messages)
        reply = self.script(messages)
        reply = AIMessage(reply) if isinstance(reply, str) else reply
        return ChatResult(generations=[ChatGeneration(message=reply)])

    def bind_tools(self, tools, **kwargs):
        return self

    @property
    def _llm_type(self):
        return "scripted"


def agent_on(store, model=None, tools=(), **options):
    return create_agent(model or Scripted(), tools, checkpointer=ChatkeepSaver(store), **options)


def thread(thread_id="t", **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def say(text):
    return {"messages": [{"role": "user", "content": text}]}


def texts(messages):
    return [str(message.text) for message in messages]
