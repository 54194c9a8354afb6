"""Middleware that bounds what an agent's model is sent."""

from collections.abc import Callable, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langgraph.config import get_config

from chatkeep import Message, OverflowHandler, Store
from chatkeep.plans import Plan, either, plan, twins
from chatkeep_langchain.messages import from_core, to_core
from chatkeep_langchain.threads import conversation_of


def with_messages(
    request: ModelRequest[Any], before: Sequence[Message], after: Sequence[Message]
) -> ModelRequest[Any]:
    """The request with `after` as its messages. `before` are its own, in the core's form."""
    originals = dict(zip(map(id, before), request.messages, strict=True))
    messages: list[Any] = [originals.get(id(message)) or from_core(message) for message in after]
    return request.override(messages=messages)


class WindowMiddleware(AgentMiddleware[Any, Any, Any]):
    """Sends the model a valid window of the store's capacity. The agent's state stays whole."""

    def __init__(self, store: Store, overflow: OverflowHandler | None = None) -> None:
        super().__init__()
        self.store = store
        self.overflow = overflow

    def _wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Any]
    ) -> Plan[Any]:
        chat = conversation_of(self.store, get_config(), self.overflow)
        messages = list(map(to_core, request.messages))
        window = yield from plan(chat.fit, messages)
        return (yield from either(handler, handler, with_messages(request, messages, window)))

    wrap_model_call, awrap_model_call = twins(_wrap_model_call)
