"""Wherever a message lies in graph state, a reference to its row is stored in its place."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, Final

from langchain_core.messages import BaseMessage, BaseMessageChunk, RemoveMessage
from langgraph.types import Send

from chatkeep import InvalidInput
from chatkeep_langchain.messages import as_message

# {LIST: [start, stop, ...]} stands for a list of messages, and {ONE: ...} for a single one.
LIST, ONE, MODEL = "__chatkeep_list__", "__chatkeep_one__", "__chatkeep_model__"
# Beside it, for messages that were given as dicts: each dict, less what its row holds.
SHELLS: Final = "shells"
IN_ROW: Final = 0
ERASED: Final = object()
ATOMS: Final = frozenset({str, int, float, bool, bytes, type(None)})


def storable(item: Any, dicts_too: bool) -> BaseMessage | None:
    """The message that `item` is, if it is one with a place in the transcript."""
    if isinstance(item, dict):
        has_shape = (
            dicts_too
            and isinstance(item.get("content", 0), str | list | None)
            and isinstance(item.get("id"), str | None)
        )
        try:
            item = as_message(item) if has_shape else None
        except InvalidInput:
            return None
    if not isinstance(item, BaseMessage) or isinstance(item, RemoveMessage):
        return None
    return as_message(item) if isinstance(item, BaseMessageChunk) else item


def rebuild(value: Any, visit: Callable[[Any, Any], Any]) -> Any:
    """`value` with `visit(child, its name)` for each child. The same object if none changes."""
    if isinstance(value, list | tuple):
        items = [visit(item, None) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(value, "_make"):
            return value._make(None if item is ERASED else item for item in items)
        return type(value)(item for item in items if item is not ERASED)
    if isinstance(value, dict):
        fields = value
    elif isinstance(value, Send):
        fields = {"arg": value.arg}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {
        name: None if new is ERASED else new
        for name, old in fields.items()
        if (new := visit(old, name)) is not old
    }
    if not changed or isinstance(value, dict):
        return {**value, **changed} if changed else value
    value = copy.copy(value)
    for name, new in changed.items():
        object.__setattr__(value, name, new)
    return value


def listed_by(value: Any) -> list[range] | None:
    """The positions in a reference to a list of messages. None for any other value."""
    if isinstance(value, dict) and LIST in value:
        return list(map(range, value[LIST][::2], value[LIST][1::2]))
    return None
