"""Messages on their way in."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from msgspec.structs import replace

from chatkeep._codec import digest, encode
from chatkeep.errors import InvalidInput
from chatkeep.message import Message

MessageLike: TypeAlias = Message | Mapping[str, Any]


def as_messages(given: MessageLike | Iterable[MessageLike]) -> list[Message]:
    if isinstance(given, list):
        items: Iterable[object] = given
    elif isinstance(given, Message | Mapping | str | bytes) or hasattr(given, "model_dump"):
        items = [given]  # a pydantic model is iterable, but is no batch
    else:
        items = given if isinstance(given, Iterable) else [given]
    return [item if isinstance(item, Message) else _from_dict(item) for item in items]


def _from_dict(item: object) -> Message:
    if not isinstance(item, Mapping):
        raise InvalidInput(
            f"a message must be a chatkeep.Message or a dict, not a {type(item).__name__}; "
            "a framework's messages go through its adapter"
        )
    return Message.from_dict(item)


def filed_roles(messages: Iterable[Message]) -> list[str]:
    """The `message_role` of each row. Only the pinned row is filed under `system`."""
    return ["user" if message.role == "system" else message.role for message in messages]


def pin_digest(message: Message) -> int | None:
    """Tells a system message from another, whatever id a framework made up for it."""
    return digest(encode(replace(message, message_id=None))) if message.pinnable else None
