"""What `store.import_from` and `store.import_file` need to read LlamaIndex's stored messages."""

import json
from typing import Any, Final, Literal

import msgspec
from llama_index.core.base.llms.types import ChatMessage, MessageRole, TextBlock

from chatkeep import InvalidInput, Message
from chatkeep_llamaindex.blocks import build
from chatkeep_llamaindex.messages import to_core


class _Strict(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _TextBlock(_Strict):
    block_type: Literal["text"]
    text: str


class _Text(_Strict):
    """A message that has one block, of text."""

    role: MessageRole
    blocks: tuple[_TextBlock]
    additional_kwargs: dict[str, Any]


_read_text: Final = msgspec.json.Decoder(_Text).decode


def from_json(text: str) -> Message:
    """A stored message. Plain text skips LlamaIndex's validators, which are slow."""
    try:
        plain = _read_text(text)
    except msgspec.DecodeError:
        return from_data(json.loads(text))
    if not plain.additional_kwargs:
        return Message(plain.role.value, plain.blocks[0].text)
    block = build(TextBlock, {"block_type": "text", "text": plain.blocks[0].text})
    fields = {"role": plain.role, "additional_kwargs": plain.additional_kwargs, "blocks": [block]}
    return to_core(build(ChatMessage, fields))


def from_data(data: Any) -> Message:
    # LlamaIndex would read any other object as an empty message from the user.
    if not isinstance(data, dict) or "role" not in data or not data.keys() & {"blocks", "content"}:
        raise InvalidInput("it must be an object with a role, and blocks or content")
    extras = data.get("additional_kwargs") or {}
    # Validation fails on legacy `images`, which the blocks already hold.
    message = ChatMessage(**{**data, "additional_kwargs": {}})
    message.additional_kwargs = dict(extras)
    return to_core(message)
