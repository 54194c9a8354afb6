"""A conversation's owner, title and metadata, and lists of conversations."""

from datetime import UTC, datetime
from typing import Annotated, Any, Final

from msgspec import Meta

from chatkeep._checks import (
    MAX_TITLE_BYTES,
    UNSET,
    Id,
    Unset,
    check_count,
    check_id,
    check_text,
)
from chatkeep._codec import decode_value, encode_value
from chatkeep._db.work import Later, Mode, Op
from chatkeep._ops.cursors import read_cursor, write_cursor
from chatkeep._ops.handle import Catalog, Handle
from chatkeep._ops.head import Head, change
from chatkeep._ops.read import select
from chatkeep.errors import InvalidInput, NotOwner
from chatkeep.plans import Plan
from chatkeep.records import ConversationInfo, ConversationPage

LATEST: Final = datetime.max.replace(tzinfo=UTC)
AwareTime = Annotated[datetime, Meta(tz=True)]

_SELECT: Final = """
    SELECT user_id, message_key, coalesce(title, derived_title), metadata_json,
        created_at, updated_at, message_count
    FROM {conversations} c
"""
_UPDATE: Final = Later("""
    UPDATE {conversations} SET user_id = $2,
        title = CASE WHEN $3 THEN $4 ELSE title END,
        metadata_json = coalesce($5, metadata_json)
    WHERE message_key = $1
""")


def _read_info(row: tuple[Any, ...]) -> ConversationInfo:
    user_id, key, title, metadata_json, *rest = row
    metadata = decode_value(metadata_json, f"metadata of {key!r}") if metadata_json else {}
    return ConversationInfo(key, user_id, title, metadata, *rest)


def info(chat: Handle) -> Plan[ConversationInfo | None]:
    """The conversation's owner, title, metadata, times and length, or None if it does not exist."""
    rows = yield from select(chat, f"{_SELECT} WHERE message_key = $1", chat.id)
    return _read_info(rows.all()[0]) if rows else None


def update(
    chat: Handle,
    *,
    title: str | Unset | None = UNSET,
    metadata: dict[str, Any] | Unset = UNSET,
    user_id: Id | Unset = UNSET,
) -> Plan[None]:
    """Set what is given, creating the conversation if need be.

    `title=None` goes back to the default title. `user_id` needs a conversation with no owner yet.
    """
    new_title = None if title in (UNSET, None) else check_text(title, "title", MAX_TITLE_BYTES)
    if metadata is not UNSET and not isinstance(metadata, dict):
        raise InvalidInput(f"metadata must be a dict, not a {type(metadata).__name__}")
    metadata_json = None if metadata is UNSET else encode_value(metadata, "metadata")
    owner = None if user_id is UNSET else check_id(user_id, "user_id")

    def body(head: Head) -> Op[None]:
        if owner is not None and head.user_id not in (None, owner):
            raise NotOwner(f"conversation {chat.id!r} has an owner already, which cannot change")
        yield _UPDATE, chat.id, owner or head.user_id, title is not UNSET, new_title, metadata_json

    yield from change(chat, body)


def owned_by(user_id: Id | None, all_users: bool) -> tuple[str, str | None]:
    """A condition on conversations `c`, and the value of its parameter, $1."""
    if all_users and user_id is not None:
        raise InvalidInput("pass a user_id or all_users=True, not both")
    if user_id is not None:
        return "c.user_id = $1", check_id(user_id, "user_id")
    return "$1::text IS NULL" + ("" if all_users else " AND c.user_id IS NULL"), None


def list_conversations(
    store: Catalog,
    user_id: Id | None = None,
    *,
    limit: int = 50,
    after: str | None = None,
    all_users: bool = False,
) -> Plan[ConversationPage]:
    """A user's conversations, most recently active first. With no user, the ownerless ones."""
    condition, owner = owned_by(user_id, all_users)
    check_count(limit, "limit")
    start = (LATEST, "") if after is None else read_cursor(after, tuple[AwareTime, str])
    # `user_id` leads the order so that the index serves it for the ownerless too.
    order = "" if all_users else "user_id DESC,"
    statement = f"""
        {_SELECT} WHERE {condition} AND active_hour <= $2 AND (updated_at, message_key) < ($2, $3)
        ORDER BY {order} active_hour DESC, updated_at DESC, message_key DESC LIMIT $4
    """

    def op() -> Op[list[tuple[Any, ...]]]:
        return (yield statement, owner, *start, limit + 1).all()

    rows = yield from store._db.run(op, Mode.READ)
    page = ConversationPage(map(_read_info, rows[:limit]))
    if len(rows) > limit:
        page.next = write_cursor(page[-1].updated_at, page[-1].id)
    return page


def conversation_ids(
    store: Catalog, user_id: Id | None = None, *, all_users: bool = False
) -> Plan[list[str]]:
    """The id of each of a user's conversations that holds a message or agent state."""
    condition, owner = owned_by(user_id, all_users)
    statement = f"""
        SELECT message_key FROM {{conversations}} c WHERE {condition} AND (message_count > 0
            OR EXISTS (SELECT FROM {{states}} WHERE message_key = c.message_key))
        ORDER BY message_key
    """

    def op() -> Op[list[str]]:
        return (yield statement, owner).column(0)

    return (yield from store._db.run(op, Mode.READ))
