"""What `store.import_from` needs to read langchain-postgres's rows and LangGraph's threads."""

from typing import Any, Final, Literal

import msgspec
from langchain_core.messages import messages_from_dict

from chatkeep import Message
from chatkeep_langchain.messages import FIELDS, to_core

_ROLES: Final = {"human": "user", "ai": "assistant", "system": "system"}
_REPORTED: Final = "additional_kwargs", "response_metadata", "usage_metadata"


class _Text(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A message that has text, and at most what a provider reports about a reply."""

    type: Literal["human", "ai", "system"]
    content: str
    name: str | None = None
    id: str | None = None
    additional_kwargs: dict[Literal["refusal"], None] | None = None
    response_metadata: dict[str, Any] | None = None
    tool_calls: tuple[()] | None = None
    invalid_tool_calls: tuple[()] | None = None
    usage_metadata: dict[str, Any] | None = None


class _Row(msgspec.Struct, gc=False):
    type: str
    data: _Text


_read_text: Final = msgspec.json.Decoder(_Row).decode


def from_json(text: str) -> Message:
    """A row of langchain-postgres. Plain text skips LangChain's validators, which are slow."""
    try:
        row = _read_text(text)
        if row.type == (data := row.data).type:
            message = Message(_ROLES[data.type], data.content, data.name, message_id=data.id)
            if not (data.additional_kwargs or data.response_metadata or data.usage_metadata):
                return message
            if data.type == "ai":
                fields = {name: value for name in _REPORTED if (value := getattr(data, name))}
                message.native = {FIELDS: fields}
                return message
    except msgspec.ValidationError:
        pass
    return to_core(messages_from_dict([msgspec.json.decode(text)])[0])


def thread_reader() -> Any:
    try:
        from chatkeep_langchain.stock_threads import ThreadReader
    except ImportError as error:
        raise ImportError(
            "this source needs the `langgraph` extra and LangGraph's own saver: install "
            f"chatkeep[langgraph] and langgraph-checkpoint-postgres ({error})"
        ) from error
    return ThreadReader
