"""What every operation on one conversation starts from."""

from chatkeep._checks import UNSET, Unset
from chatkeep._db.database import Database
from chatkeep.errors import InvalidInput, NotOwner
from chatkeep.overflow import OverflowHandler


class Handle:
    __slots__ = ("_db", "capacity", "id", "overflow", "user_id")

    def __init__(
        self,
        db: Database,
        id: str,
        user_id: str | Unset | None,
        capacity: int,
        overflow: OverflowHandler | None,
    ) -> None:
        self._db = db
        self.id = id
        self.user_id = user_id
        self.capacity = capacity
        self.overflow = None if overflow is None else check_handler(overflow)


class Catalog:
    """What every operation across conversations starts from."""

    _db: Database


def check_handler(handler: OverflowHandler | None) -> OverflowHandler:
    if handler is None or isinstance(handler, type) or not callable(getattr(handler, "plan", None)):
        raise InvalidInput("an overflow handler is needed, such as Trim() or Summarize(fn)")
    return handler


def new_owner(chat: Handle) -> str | None:
    return None if chat.user_id is UNSET else chat.user_id


def check_owner(chat: Handle, owner: str | None) -> None:
    if chat.user_id is not UNSET and chat.user_id != owner:
        who = "a visitor" if chat.user_id is None else f"user {chat.user_id!r}"
        raise NotOwner(f"conversation {chat.id!r} does not belong to {who}; use an id of their own")
