"""Taking the messages out of graph state, and putting them back.

Wherever a message lies in a value, a reference to its row takes its place.
"""

import copy
import dataclasses
import marshal
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final

from langchain_core.messages import BaseMessage, BaseMessageChunk, RemoveMessage
from langgraph.types import Send
from pydantic import BaseModel

from chatkeep import InvalidInput, Message
from chatkeep.agents import Drafting, Ledger, Loaded, fingerprint, pack, unpack
from chatkeep_langchain.messages import FORM, as_message, from_core, to_core

# {_LIST: [start, stop, ...]} stands for a list of messages, and {_ONE: ...} for a single one.
_LIST, _ONE, _MODEL = "__chatkeep_list__", "__chatkeep_one__", "__chatkeep_model__"
# Beside it, for messages that were given as dicts: each dict, less what its row holds.
_SHELLS: Final = "shells"
_IN_ROW: Final = 0
_ERASED: Final = object()
_ATOMS: Final = frozenset({str, int, float, bool, bytes, type(None)})


def _key(message: BaseMessage) -> Hashable:
    """Changes whenever the message does, since middleware edits messages in place."""
    rest = [*message.__dict__.values(), message.__pydantic_extra__]
    text = rest.pop(0) if type(rest[0]) is str else ""  # a str remembers its own hash
    try:
        # Version 2 writes equal values as equal bytes. Nothing is ever loaded from them.
        return hash((text, marshal.dumps(rest, 2)))
    except ValueError:
        return fingerprint(to_core(message))


def keys_of(messages: Sequence[BaseMessage]) -> list[Hashable]:
    keys = list(map(_key, messages))
    if len(set(keys)) < len(keys):
        repeats = Counter[Hashable]()
        for index, key in enumerate(keys):
            keys[index] = (key, repeats[key]) if repeats[key] else key
            repeats[key] += 1
    return keys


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


def _rebuild(value: Any, visit: Callable[[Any, Any], Any]) -> Any:
    """`value` with `visit(child, its name)` for each child. The same object if none changes."""
    if isinstance(value, list | tuple):
        items = [visit(item, None) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if hasattr(value, "_make"):
            return value._make(None if item is _ERASED else item for item in items)
        return type(value)(item for item in items if item is not _ERASED)
    if isinstance(value, dict):
        fields = value
    elif isinstance(value, Send):
        fields = {"arg": value.arg}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {
        name: None if new is _ERASED else new
        for name, old in fields.items()
        if (new := visit(old, name)) is not old
    }
    if not changed or isinstance(value, dict):
        return {**value, **changed} if changed else value
    value = copy.copy(value)
    for name, new in changed.items():
        object.__setattr__(value, name, new)
    return value


class Referrer:
    """Turns the messages in values into references, and notes the positions that they name."""

    def __init__(self, drafting: Drafting, messages_key: str) -> None:
        self._drafting = drafting
        self._messages_key = messages_key
        self.mentioned: list[range] = []

    def refer(self, value: Any, name: Any = None) -> Any:
        if type(value) in _ATOMS:
            return value
        dicts_too = name == self._messages_key
        if isinstance(value, list) and value:
            return self._refer_to_list(value, dicts_too)
        if (message := storable(value, dicts_too)) is not None:
            return self._reference(_ONE, [value], [message])
        if isinstance(value, BaseModel) and not isinstance(value, BaseMessage):
            # A model's fields are validated when it is loaded, so references travel beside it.
            fields = _rebuild(value.__dict__, self.refer)
            moved = {key: new for key, new in fields.items() if new is not value.__dict__[key]}
            emptied: dict[str, Any] = {
                key: [] if isinstance(getattr(value, key), list) else None for key in moved
            }
            return {_MODEL: [value.model_copy(update=emptied), moved]} if moved else value
        return _rebuild(value, self.refer)

    def at(self, spans: list[range], form: str = _LIST) -> dict[str, Any]:
        """A reference to messages whose positions are known."""
        self.mentioned += spans
        return {form: [end for span in spans for end in (span.start, span.stop)]}

    def _refer_to_list(self, items: list[Any], dicts_too: bool) -> Any:
        kinds = set(map(type, items))
        if kinds <= _ATOMS:
            return items
        unusual = BaseMessageChunk, RemoveMessage
        if all(issubclass(kind, BaseMessage) and not issubclass(kind, unusual) for kind in kinds):
            return self._reference(_LIST, (), items)
        messages = [message for item in items if (message := storable(item, dicts_too))]
        if len(messages) == len(items):
            return self._reference(_LIST, items, messages)
        name = self._messages_key if dicts_too else None
        return _rebuild(items, lambda item, _: self.refer(item, name))

    def _reference(
        self, form: str, given: Sequence[Any], messages: list[BaseMessage]
    ) -> dict[str, Any]:
        positions = self._drafting.positions(keys_of(messages), lambda n: _to_row(messages[n]))
        reference = self.at(pack(positions), form)
        if any(isinstance(item, dict) for item in given):
            rows = zip(given, messages, positions, strict=True)
            reference[_SHELLS] = [_shell(item, message) for item, message, kept in rows if kept]
        return reference


def _to_row(message: BaseMessage) -> Message:
    stored = to_core(message)
    if message.id is None:
        stored.native.setdefault(FORM, {})["no_id"] = True
    return stored


def _shell(item: Any, message: BaseMessage) -> dict[Any, Any] | None:
    if not isinstance(item, dict):
        return None
    held = {"content": message.content, "id": message.id}
    return {key: _IN_ROW if key in held and held[key] == item[key] else item[key] for key in item}


def listed_by(value: Any) -> list[range] | None:
    """The positions in a reference to a list of messages. None for any other value."""
    if isinstance(value, dict) and _LIST in value:
        return list(map(range, value[_LIST][::2], value[_LIST][1::2]))
    return None


class Resolver:
    """Turns references back into messages. One whose row was erased is left out."""

    def __init__(self, loaded: Loaded, ledger: Ledger | None, messages_key: str) -> None:
        self._loaded = loaded
        self._ledger = ledger
        self._messages_key = messages_key

    def value(self, stored: Any, channel: str) -> Any:
        value = self._resolve(stored, channel)
        return None if value is _ERASED else value

    def _resolve(self, value: Any, name: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if not isinstance(value, dict):
            return _rebuild(value, self._resolve)
        if _MODEL in value:
            model, moved = value[_MODEL]
            fields = _rebuild(moved, self._resolve)
            return model | fields if isinstance(model, dict) else model.model_copy(update=fields)
        if _LIST in value:
            return list(self.items(value).values()) if _SHELLS in value else self._list(value)
        if _ONE in value:
            found = self.items({**value, _LIST: value[_ONE]}).values()
            return next(iter(found), [] if name == self._messages_key else _ERASED)
        return _rebuild(value, self._resolve)

    def _list(self, reference: dict[str, Any]) -> list[BaseMessage]:
        return self.messages(unpack(listed_by(reference) or ()))

    def items(self, reference: dict[str, Any]) -> dict[int, Any]:
        """The members of a list by position, each in the form in which it was given."""
        positions = unpack(listed_by(reference) or ())
        shells = dict(zip(positions, reference.get(_SHELLS, ()), strict=False))
        alive = [position for position in positions if position in self._loaded.messages]
        return {
            position: _fill(shells.get(position), message)
            for position, message in zip(alive, self.messages(alive), strict=True)
        }

    def messages(self, positions: list[int]) -> list[BaseMessage]:
        rows = self._loaded.messages
        positions = list(filter(rows.__contains__, positions))
        messages = list(map(from_core, map(rows.__getitem__, positions)))
        for position, message in zip(positions, messages, strict=True):
            # The graph would give it a random id, and so make it a new message on every run.
            if message.id is None and "no_id" not in rows[position].native.get(FORM, ()):
                message.id = f"chatkeep-{position}"
        if self._ledger is not None:
            self._ledger.learn(self._loaded, keys_of(messages), positions)
        return messages


def _fill(shell: dict[Any, Any] | None, message: BaseMessage) -> Any:
    if shell is None:
        return message
    held = {"content": message.content, "id": message.id}
    return shell | {key: held[key] for key in held if shell.get(key) == _IN_ROW}
