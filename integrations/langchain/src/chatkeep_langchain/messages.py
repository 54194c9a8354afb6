"""LangChain's messages to the core's, and back."""

from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    BaseMessageChunk,
    ChatMessage,
    FunctionMessage,
    HumanMessage,
    MessageLikeRepresentation,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
)

from chatkeep import CorruptMessage, InvalidInput, Message, ToolCall

KEY: Final = "langchain"
# The fields that the core's message holds. The rest are kept under `native`, unless at default.
_SHARED: Final = frozenset({"content", "type", "name", "id", "tool_call_id", "tool_calls", "role"})
_CALL_KEYS: Final = frozenset({"name", "args", "id", "type"})
_SUMMARY: Final = "lc_source", "summarization"
_DEVELOPER: Final = "__openai_role__", "developer"
_ALIASES: Final = frozenset({None, "tool", "developer", "chatbot", "model"})


class _Kind(NamedTuple):
    cls: type[BaseMessage]
    role: str
    defaults: dict[str, Any]
    factories: list[tuple[str, Callable[..., Any]]]


def _kind(cls: type[BaseMessage], role: str) -> _Kind:
    fields = cls.model_fields
    factories = {
        name: field.default_factory
        for name, field in fields.items()
        if field.default_factory and name != "id"
    }
    defaults = {
        name: None
        if name == "id" or field.is_required()
        else field.get_default(call_default_factory=True)
        for name, field in fields.items()
    }
    return _Kind(cls, role, defaults, list(factories.items()))


_BY_TYPE: Final = {
    "human": _kind(HumanMessage, "user"),
    "ai": _kind(AIMessage, "assistant"),
    "system": _kind(SystemMessage, "system"),
    "tool": _kind(ToolMessage, "function"),
    "function": _kind(FunctionMessage, "function"),
    "chat": _kind(ChatMessage, "user"),
}
_BY_CLASS: Final = {kind.cls: kind for kind in _BY_TYPE.values()}
_BY_ROLE: Final = {kind.role: kind for kind in reversed(_BY_TYPE.values())}


def as_message(given: MessageLikeRepresentation) -> BaseMessage:
    """A whole message, from a streamed chunk, a dict or a tuple."""
    if isinstance(given, BaseMessageChunk):
        return message_chunk_to_message(given)
    if isinstance(given, BaseMessage):
        return given
    try:
        return convert_to_messages([given])[0]
    except (ValueError, NotImplementedError, TypeError, KeyError):
        raise InvalidInput(f"a {type(given).__name__} was given that is not a message") from None


def to_core(message: Any) -> Message:
    native: dict[str, Any] = {}
    kind = _BY_CLASS.get(type(message))
    if kind is None:
        message = as_message(message)
        kind = next((k for cls, k in _BY_CLASS.items() if isinstance(message, cls)), None)
        if kind is None:
            raise InvalidInput(
                f"a {type(message).__name__} cannot be stored as a message; to remove one, "
                "assign history.messages or use chat.pop()"
            )
        if type(message) is not kind.cls:
            native["class"] = _class_name(type(message))
    fields, defaults = message.__dict__, kind.defaults
    own = {
        name: value
        for name, value in fields.items()
        if name not in defaults or (name not in _SHARED and not _is_default(value, defaults[name]))
    }
    stored = Message(
        fields["role"] if kind.cls is ChatMessage else kind.role,
        fields["content"],
        fields["name"],
        message_id=fields["id"],
        tool_call_id=fields.get("tool_call_id"),
    )
    if kind.cls is ChatMessage or kind.cls is FunctionMessage:
        native["type"] = defaults["type"]
    if fields["type"] != defaults["type"]:
        own["type"] = fields["type"]
    if fields.get("tool_calls") or "invalid_tool_calls" in own:
        _write_calls(fields, stored, own)
    if extras := own.get("additional_kwargs"):
        stored.summary = extras.get(_SUMMARY[0]) == _SUMMARY[1]
        if kind.cls is SystemMessage and extras.get(_DEVELOPER[0]) == _DEVELOPER[1]:
            stored.source_role = "developer"
    artifact = own.get("artifact")
    if isinstance(artifact, list) and set(map(type, artifact)) == {Document}:
        native["documents"] = True
    if message.__pydantic_extra__:
        native["extra"] = message.__pydantic_extra__
    if own:
        native["fields"] = own
    if native:
        stored.native = {KEY: native}
    return stored


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and value == default)


def _write_calls(fields: dict[str, Any], stored: Message, own: dict[str, Any]) -> None:
    calls = fields["tool_calls"]
    stored.tool_calls = [ToolCall(call["name"], call["args"], call.get("id")) for call in calls]
    if any(call.keys() != _CALL_KEYS for call in calls):
        own["tool_calls"] = calls
    # A provider is sent these too, and wants a result for each.
    stored.tool_calls += [
        ToolCall(call.get("name") or "", call.get("args") or "", call.get("id"))
        for call in fields["invalid_tool_calls"]
    ]


def from_core(stored: Message) -> BaseMessage:
    try:
        return _build(stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        row = "a row" if stored.id is None else f"row {stored.id}"
        raise CorruptMessage(
            f"{row} of the message table has LangChain fields of the wrong shape "
            f"({type(error).__name__}); mend it, or erase it with chat.remove(id)",
            stored.id,
        ) from None


_new: Final = object.__new__
_set: Final = object.__setattr__


def _build(stored: Message) -> BaseMessage:
    native = stored.native.get(KEY)
    kind = _BY_ROLE[stored.role]
    if native and "type" in native:
        kind = _BY_TYPE[native["type"]]
    elif stored.source_role not in _ALIASES:
        kind = _BY_TYPE["chat"]
    elif kind.cls is ToolMessage and stored.tool_call_id is None:
        kind = _BY_TYPE["function"]
    cls, fields = kind.cls, kind.defaults.copy()
    for name, factory in kind.factories:
        fields[name] = factory()
    fields["content"] = "" if stored.content is None else stored.content
    fields["name"], fields["id"] = stored.name, stored.message_id
    if cls is ToolMessage:
        fields["tool_call_id"] = stored.tool_call_id
    elif cls is ChatMessage:
        fields["role"] = stored.source_role or stored.role
    elif cls is FunctionMessage:
        fields["name"] = stored.name or ""
    elif stored.tool_calls and cls is AIMessage:
        _read_calls(stored, fields)
    if stored.metadata or stored.summary or stored.source_role == "developer":
        marks = [_SUMMARY] * stored.summary + [_DEVELOPER] * (stored.source_role == "developer")
        fields["additional_kwargs"] = stored.metadata | dict(marks * (cls is not ChatMessage))
    extra: dict[str, Any] = {}
    if native:
        if "fields" in native:
            fields.update(native["fields"])
        if len(native) > ("fields" in native):
            cls, extra = _read_rarities(native, kind, fields)
    # Built as unpickling builds it. The validators have run once, before it was stored: they
    # cost several times the rest of a read, and running them again can change a message.
    message = _new(cls)
    _set(message, "__dict__", fields)
    _set(message, "__pydantic_fields_set__", set(fields))
    _set(message, "__pydantic_extra__", extra)
    _set(message, "__pydantic_private__", None)
    return message


def _read_calls(stored: Message, fields: dict[str, Any]) -> None:
    for call in stored.tool_calls:
        entry = {"name": call.name, "args": call.arguments, "id": call.id, "type": "tool_call"}
        if isinstance(call.arguments, str):
            fields["invalid_tool_calls"].append(
                entry | {"type": "invalid_tool_call", "error": None}
            )
        else:
            fields["tool_calls"].append(entry if call.arguments else entry | {"args": {}})


def _read_rarities(
    native: dict[str, Any], kind: _Kind, fields: dict[str, Any]
) -> tuple[type[BaseMessage], dict[str, Any]]:
    if native.get("documents"):
        fields["artifact"] = [Document(**item) for item in fields["artifact"]]
    extra = dict(native.get("extra", {}))
    if "class" in native:
        # Only a class that the program has defined already: a row never causes an import.
        for cls in _subclasses(kind.cls):
            same = _class_name(cls) == native["class"] and cls.model_fields.keys() == fields.keys()
            if same and not cls.__private_attributes__:
                return cls, extra
        fields["type"] = kind.defaults["type"]
        extra |= {name: fields.pop(name) for name in list(fields) if name not in kind.defaults}
    return kind.cls, extra


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(cls: type[BaseMessage]) -> Iterator[type[BaseMessage]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def seen_as(stored: Message) -> Message:
    """A stored message as LangChain would write it back."""
    return to_core(from_core(stored))
