"""What `store.import_from` and `store.import_file` need to read LlamaIndex's stored messages."""

import json
from typing import Any, Final, Literal

import msgspec
from llama_index.core.base.llms.types import ChatMessage

from chatkeep import InvalidInput, Message
from chatkeep_llamaindex.messages import to_core


class _Strict(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _TextBlock(_Strict):
    block_type: Literal["text"]
    text: str


class _Text(_Strict):
    """A message that has one text block and nothing else."""

    role: Literal["user", "assistant", "system"]
    blocks: tuple[_TextBlock]
    additional_kwargs: _Strict


_read_text: Final = msgspec.json.Decoder(_Text).decode


def from_json(text: str) -> Message:
    """A stored message. Plain text skips LlamaIndex's validators, which are slow."""
    try:
        plain = _read_text(text)
    except msgspec.DecodeError:
        return from_data(json.loads(text))
    return Message(plain.role, plain.blocks[0].text)


def from_data(data: Any) -> Message:
    # LlamaIndex would read any other object as an empty message from the user.
    if not isinstance(data, dict) or "role" not in data or not data.keys() & {"blocks", "content"}:
        raise InvalidInput("it must be an object with a role, and blocks or content")
    extras = data.get("additional_kwargs") or {}
    # Validation fails on legacy `images`, which the blocks already hold.
    message = ChatMessage(**{**data, "additional_kwargs": {}})
    message.additional_kwargs = dict(extras)
    return to_core(message)
