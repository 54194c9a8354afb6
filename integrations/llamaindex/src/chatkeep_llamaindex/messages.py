"""LlamaIndex's messages to the core's, and back."""

from typing import Any, Final

from llama_index.core.base.llms.types import ChatMessage, MessageRole, TextBlock
from pydantic import BaseModel

from chatkeep import CorruptMessage, InvalidInput, Message, ToolCall
from chatkeep_llamaindex.blocks import (
    Fields,
    build,
    check_fields,
    from_part,
    put_together,
    take_apart,
)

KEY: Final = "llamaindex"
_ROLES: Final = {role.value: role for role in MessageRole}
_TEXT: Final = {"block_type": "text"}
# The extras that are more than data to keep.
_PLACED: Final = frozenset({"name", "tool_call_id", "tool_calls", "images"})
_CALL: Final = {"block_type": "tool_call"}


def to_core(message: ChatMessage) -> Message:
    if type(message) is not ChatMessage:
        if not isinstance(message, ChatMessage):
            raise InvalidInput(f"a message must be a ChatMessage, not a {type(message).__name__}")
        check_fields(message, ChatMessage)
    blocks = message.blocks
    stored = Message(getattr(message.role, "value", message.role))
    native: Fields = {}
    if len(blocks) == 1 and type(blocks[0]) is TextBlock:
        stored.content = blocks[0].text
        if _PLACED.isdisjoint(extras := message.additional_kwargs or {}):
            if extras:
                stored.native = {KEY: {"kwargs": dict(extras)}}
            return stored
        layouts = [_TEXT]
    else:
        content: list[Any] = []
        layouts = [take_apart(block, content, stored.tool_calls) for block in blocks]
        only_text = len(content) == 1 and content[0]["type"] == "text"
        stored.content = content[0]["text"] if only_text else content or None
    extras = _plain_extras(message)
    if isinstance(extras.get("name"), str):
        stored.name = extras["name"]
    if stored.role == "function" and isinstance(extras.get("tool_call_id"), str):
        stored.tool_call_id = extras["tool_call_id"]
    if not stored.tool_calls and stored.role == "assistant":
        stored.tool_calls = _legacy_calls(extras.get("tool_calls"))
    usual = [_TEXT] * len(_shown_parts(stored)) + [_CALL] * len(stored.tool_calls)
    if layouts != usual:
        native["blocks"] = layouts
    if list(extras.items()) != list(_usual_extras(stored).items()):
        native["kwargs"] = extras
    if message.role == "function" and stored.tool_call_id is not None:
        native["role"] = "function"
    if native:
        stored.native = {KEY: native}
    return stored


def _plain_extras(message: ChatMessage) -> Fields:
    extras = dict(message.additional_kwargs)
    if isinstance(calls := extras.get("tool_calls"), list):
        extras["tool_calls"] = [c.model_dump() if isinstance(c, BaseModel) else c for c in calls]
    if images := extras.get("images"):
        # LlamaIndex has copied them into the blocks, and would again whenever it validates.
        copied = sum(block.block_type == "image" for block in message.blocks)
        if not isinstance(images, list | tuple) or len(images) > copied:
            raise InvalidInput("additional_kwargs.images cannot be stored; pass ImageBlocks")
        del extras["images"]
    return extras


def _legacy_calls(calls: Any) -> list[ToolCall]:
    """Calls in a provider's form, or dumped `ToolSelection`s. Any other form stays LlamaIndex's."""
    try:
        return [
            ToolCall(call["tool_name"], call["tool_kwargs"], call["tool_id"])
            if "tool_name" in call
            else ToolCall.from_dict(call)
            for call in calls or ()
        ]
    except (AttributeError, KeyError, TypeError):
        return []


def _shown_parts(stored: Message) -> list[Any]:
    """Less what providers refuse: empty text beside calls, and media that has only a file id."""
    return [
        part
        for part in stored.parts
        if part.text or part.base64 or part.url or (part.kind == "text" and not stored.tool_calls)
    ]


def _usual_extras(stored: Message) -> Fields:
    # LlamaIndex would take `images` for documents to open.
    extras = {name: value for name, value in stored.metadata.items() if name != "images"}
    if stored.tool_call_id is not None:
        extras["tool_call_id"] = stored.tool_call_id
    if stored.name is not None:
        extras["name"] = stored.name
    return extras


def from_core(stored: Message) -> ChatMessage:
    content, role = stored.content, stored.role
    if (
        type(content) is str
        and not (stored.native or stored.tool_calls or stored.metadata or stored.source_role)
        and stored.name is stored.tool_call_id is None
    ):
        block = build(TextBlock, {"block_type": "text", "text": content})
        fields = {"role": _ROLES[role], "additional_kwargs": {}, "blocks": [block]}
    else:
        try:
            fields = _read_fields(stored)
        except (AttributeError, LookupError, TypeError, ValueError, StopIteration) as error:
            raise CorruptMessage.in_fields_of("LlamaIndex", stored.id, error) from None
    return build(ChatMessage, fields)


def _read_fields(stored: Message) -> Fields:
    native, content = stored.native.get(KEY, {}), stored.content
    if "role" in native:
        role = _ROLES[native["role"]]
    elif stored.role == "function" and stored.tool_call_id is not None:
        role = MessageRole.TOOL
    else:
        role = _ROLES.get(stored.source_role or "") or _ROLES[stored.role]
    calls = iter(stored.tool_calls)
    if "blocks" in native:
        items = iter([{"text": content}] if isinstance(content, str) else content or [])
        blocks = [put_together(layout, items, calls) for layout in native["blocks"]]
        if next(items, None) is not None:
            raise ValueError("content without a block")
    elif type(content) is str and not stored.tool_calls:
        blocks = [build(TextBlock, {"block_type": "text", "text": content})]
    else:
        blocks = [] if content is None else list(map(from_part, _shown_parts(stored)))
        blocks += [put_together(_CALL, iter([]), calls) for _ in stored.tool_calls]
    extras = {**native["kwargs"]} if "kwargs" in native else _usual_extras(stored)
    return {"role": role, "additional_kwargs": extras, "blocks": blocks}


def seen_as(stored: Message) -> Message:
    """A stored message as LlamaIndex would write it back."""
    try:
        return to_core(from_core(stored))
    except CorruptMessage:  # it matches nothing, so a whole-list write can get past it
        return stored
