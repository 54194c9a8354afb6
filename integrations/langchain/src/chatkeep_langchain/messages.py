"""LangChain's messages to the core's, and back."""

from collections.abc import Callable, Iterator
from typing import Any, Final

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
from pydantic import BaseModel

from chatkeep import CorruptMessage, InvalidInput, Message, ToolCall

# Under `native`: the fields that only LangChain has, and the rare facts of a message's form.
FIELDS: Final = "langchain"
FORM: Final = "langchain_form"
# The fields that the core's message holds. The rest are kept only if they are set.
_SHARED: Final = frozenset({"content", "type", "name", "id", "tool_call_id", "tool_calls", "role"})
_CALL_KEYS: Final = frozenset({"name", "args", "id", "type"})
_SUMMARY: Final = "lc_source", "summarization"
_DEVELOPER: Final = "__openai_role__", "developer"
_ALIASES: Final = frozenset({None, "tool", "developer", "chatbot", "model"})


class _Kind:
    def __init__(
        self,
        cls: type[BaseMessage],
        role: str,
        read: Callable[[Message, dict[str, Any]], None] | None = None,
    ) -> None:
        """`read` fills in the fields that only this class has."""
        self.cls, self.role, self.read = cls, role, read
        self.defaults = {
            name: None
            if name == "id" or field.is_required()
            else field.get_default(call_default_factory=True)
            for name, field in cls.model_fields.items()
        }
        self.names = set(self.defaults)
        self.own = [pair for pair in self.defaults.items() if pair[0] not in _SHARED]


def _read_calls(stored: Message, fields: dict[str, Any]) -> None:
    fields["tool_calls"], fields["invalid_tool_calls"] = [], []
    for call in stored.tool_calls:
        entry = {"name": call.name, "args": call.arguments, "id": call.id, "type": "tool_call"}
        if isinstance(call.arguments, str):
            fields["invalid_tool_calls"].append(
                entry | {"type": "invalid_tool_call", "error": None}
            )
        else:
            fields["tool_calls"].append(entry if call.arguments else entry | {"args": {}})


def _read_result(stored: Message, fields: dict[str, Any]) -> None:
    fields["tool_call_id"] = stored.tool_call_id


def _read_function(stored: Message, fields: dict[str, Any]) -> None:
    fields["name"] = stored.name or ""


def _read_role(stored: Message, fields: dict[str, Any]) -> None:
    fields["role"] = stored.source_role or stored.role


_BY_TYPE: Final = {
    "human": _Kind(HumanMessage, "user"),
    "ai": _Kind(AIMessage, "assistant", _read_calls),
    "system": _Kind(SystemMessage, "system"),
    "tool": _Kind(ToolMessage, "function", _read_result),
    "function": _Kind(FunctionMessage, "function", _read_function),
    "chat": _Kind(ChatMessage, "user", _read_role),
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
    kind = _BY_CLASS.get(type(message))
    if kind is None:
        return _other_to_core(as_message(message))
    return _to_core(message, kind, {}, {})


def _other_to_core(message: BaseMessage) -> Message:
    kind = next((kind for cls, kind in _BY_CLASS.items() if isinstance(message, cls)), None)
    if kind is None:
        raise InvalidInput(
            f"a {type(message).__name__} cannot be stored as a message; to remove one, "
            "assign history.messages or use chat.pop()"
        )
    if type(message) is kind.cls:
        return _to_core(message, kind, {}, {})
    own = {name: value for name, value in vars(message).items() if name not in kind.defaults}
    return _to_core(
        message, kind, own | {"type": message.type}, {"class": _class_name(type(message))}
    )


def _to_core(
    message: BaseMessage, kind: _Kind, own: dict[str, Any], form: dict[str, Any]
) -> Message:
    fields, cls = message.__dict__, kind.cls
    for name, default in kind.own:
        value = fields[name]
        if value is not default and (type(value) is not type(default) or value != default):
            own[name] = value
    role = fields["role"] if cls is ChatMessage else kind.role
    stored = Message(role, fields["content"], fields["name"], message_id=fields["id"])
    if cls is AIMessage:
        if fields["tool_calls"] or "invalid_tool_calls" in own:
            _write_calls(fields, stored, own)
    elif cls is ToolMessage:
        stored.tool_call_id = fields["tool_call_id"]
        artifact = fields["artifact"]
        if isinstance(artifact, list) and set(map(type, artifact)) == {Document}:
            form["documents"] = True
    elif cls is ChatMessage or cls is FunctionMessage:
        form["type"] = kind.defaults["type"]
    if own:
        stored.native[FIELDS] = own
        if extras := own.get("additional_kwargs"):
            stored.summary = extras.get(_SUMMARY[0]) == _SUMMARY[1]
            if cls is SystemMessage and extras.get(_DEVELOPER[0]) == _DEVELOPER[1]:
                stored.source_role = "developer"
    if message.__pydantic_extra__:
        form["extra"] = message.__pydantic_extra__
    if form:
        stored.native[FORM] = form
    return stored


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


_new: Final = object.__new__
_set_fields, _set_names, _set_extra, _set_private = (
    vars(BaseModel)[f"__{slot}__"].__set__
    for slot in ("dict", "pydantic_fields_set", "pydantic_extra", "pydantic_private")
)


def from_core(stored: Message) -> BaseMessage:
    native, kind = stored.native, _BY_ROLE[stored.role]
    is_usual = not (stored.source_role or stored.metadata or stored.summary or FORM in native)
    try:
        if not is_usual or kind.cls is ToolMessage:
            kind = _kind_of(stored)
        cls, fields = kind.cls, kind.defaults.copy()
        fields["content"] = "" if stored.content is None else stored.content
        fields["additional_kwargs"], fields["response_metadata"] = {}, {}
        fields["name"] = stored.name
        fields["id"] = stored.message_id
        if kind.read is not None:
            kind.read(stored, fields)
        extra: dict[str, Any] = {}
        if not is_usual:
            cls, extra = _read_unusual(stored, kind, fields)
        elif FIELDS in native:
            fields.update(native[FIELDS])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CorruptMessage.in_fields_of("LangChain", stored.id, error) from None
    # Built as unpickling builds it. The validators have run once, before it was stored: they
    # cost several times the rest of a read, and running them again can change a message.
    message = _new(cls)
    _set_fields(message, fields)
    # Safe to share, since it names every field already.
    _set_names(message, kind.names if is_usual else set(fields))
    _set_extra(message, extra)
    _set_private(message, None)
    return message


def _kind_of(stored: Message) -> _Kind:
    if "type" in stored.native.get(FORM, ()):
        return _BY_TYPE[stored.native[FORM]["type"]]
    if stored.source_role not in _ALIASES:
        return _BY_TYPE["chat"]
    if stored.role == "function" and stored.tool_call_id is None:
        return _BY_TYPE["function"]
    return _BY_ROLE[stored.role]


def _read_unusual(
    stored: Message, kind: _Kind, fields: dict[str, Any]
) -> tuple[type[BaseMessage], dict[str, Any]]:
    marks = [_SUMMARY] * stored.summary + [_DEVELOPER] * (stored.source_role == "developer")
    fields["additional_kwargs"] = stored.metadata | dict(marks * (kind.cls is not ChatMessage))
    fields.update(stored.native.get(FIELDS, ()))
    form = stored.native.get(FORM, {})
    if form.get("documents"):
        fields["artifact"] = [Document(**item) for item in fields["artifact"]]
    extra = dict(form.get("extra", {}))
    if "class" in form:
        # Only a class that the program has defined already: a row never causes an import.
        for cls in _subclasses(kind.cls):
            same = _class_name(cls) == form["class"] and cls.model_fields.keys() == fields.keys()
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
