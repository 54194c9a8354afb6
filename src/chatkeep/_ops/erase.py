"""Erasing messages and conversations."""

from collections.abc import Callable, Sequence
from typing import Final

from chatkeep._checks import check_count
from chatkeep._db.database import Database
from chatkeep._db.rows import bigints, texts
from chatkeep._db.spans import reopen
from chatkeep._db.titles import read_title
from chatkeep._db.work import Later, Op
from chatkeep._ops.ends import ENDS, read_ends
from chatkeep._ops.handle import Handle
from chatkeep._ops.head import Head, change
from chatkeep._ops.pauses import has_pause_table
from chatkeep._ops.read import PINNED, VISIBLE, read_stamped
from chatkeep.message import Message
from chatkeep.plans import Plan

# `id + 0` makes the ids a hashed filter. As a join or an index key, each would meet each position.
_ERASE_AT: Final = """
    DELETE FROM {messages} WHERE message_key = $1
    AND position = ANY($2::bigint[]) AND id + 0 = ANY($3::bigint[])
    RETURNING message_role, position
"""
_ERASE_ROW: Final = """
    DELETE FROM {messages} WHERE message_key = $1 AND id = $2 RETURNING message_role, position
"""
_AGENT_TABLES: Final = ("{states}", "{state_writes}", "{state_values}", "{claims}")


def _erase(chat: Handle, head: Head, *statement: object) -> Op[int]:
    rows = yield statement
    roles = rows.column(0)
    head.message_count -= sum(position <= head.last_position for position in rows.column(1))
    if "system" in roles:
        head.pinned_digest = None
    if "user" in roles and head.derived_title is not None:
        head.derived_title = yield from read_title(chat.id)
    return len(roles)


def erase_rows(chat: Handle, head: Head, messages: Sequence[Message]) -> Op[None]:
    """The visible list and agent checkpoints keep the positions, which now hold nothing."""
    positions, ids = bigints(m.position for m in messages), bigints(m.id for m in messages)
    yield from _erase(chat, head, _ERASE_AT, chat.id, positions, ids)


def erase_content(db: Database, keys: Sequence[str], counted: bool = False) -> Op[int]:
    """Erase all that the conversations hold but their own rows. The messages may be `counted`."""
    # With one key, Citus sees that one shard is enough.
    match, value = ("= $1", keys[0]) if len(keys) == 1 else ("= ANY($1::text[])", texts(keys))
    if (yield from has_pause_table(db)):
        yield Later(f"DELETE FROM {{pauses}} WHERE session_id {match}"), value
    for table in _AGENT_TABLES:
        yield Later(f"DELETE FROM {table} WHERE message_key {match}"), value
    statement = f"DELETE FROM {{messages}} WHERE message_key {match}"
    erased = yield statement if counted else Later(statement), value
    return erased.affected if counted else 0


def _remove(chat: Handle, choose: Callable[[], Op[list[Message]]]) -> Plan[list[Message]]:
    def body(head: Head) -> Op[list[Message]]:
        if chosen := (yield from choose()):
            yield from erase_rows(chat, head, chosen)
        head.active = bool(chosen)
        return chosen

    return (yield from change(chat, body, list[Message]))


def pop(chat: Handle, index: int = -1) -> Plan[Message | None]:
    """Erase and return the newest visible message, or the one at `index`. None if there is none."""
    check_count(index, "index", -(2**60))

    def choose() -> Op[list[Message]]:
        front, back = read_ends((yield ENDS, chat.id, max(index + 1, 0), max(-index, 0)))
        return front[index:] if index >= 0 else back[:1] * (len(back) == -index)

    return next(iter((yield from _remove(chat, choose))), None)


def remove_system_message(chat: Handle) -> Plan[Message | None]:
    """Erase and return the pinned system message."""

    def choose() -> Op[list[Message]]:
        return read_stamped((yield PINNED, chat.id))

    return next(iter((yield from _remove(chat, choose))), None)


def remove_oldest(chat: Handle, count: int | None = None) -> Plan[list[Message]]:
    """Erase and return the oldest `count` visible non-system messages, or all of them."""
    if count is not None:
        check_count(count, "count", 0)

    def choose() -> Op[list[Message]]:
        if count is None:
            return [m for m in read_stamped((yield VISIBLE, chat.id)) if m.role != "system"]
        size = count + 1
        while True:
            front = read_ends((yield ENDS, chat.id, size, 0)).front
            found = [message for message in front if message.role != "system"]
            if len(found) >= count or len(front) < size:
                return found[:count]
            size *= 2

    return (yield from _remove(chat, choose))


def remove(chat: Handle, row_id: int) -> Plan[bool]:
    """Erase the message with this `id`, be it visible, compacted or corrupt. True if it existed."""
    check_count(row_id, "row_id", 0)

    def body(head: Head) -> Op[bool]:
        head.active = (yield from _erase(chat, head, _ERASE_ROW, chat.id, row_id)) > 0
        return head.active

    return (yield from change(chat, body, bool))


def clear(chat: Handle, *, returning: bool = False) -> Plan[list[Message] | None]:
    """Erase all messages, summaries, pauses and agent state. The owner stays.

    With `returning`, give back what was visible, or None if there was no conversation.
    """

    def body(head: Head) -> Op[list[Message] | None]:
        shown = read_stamped((yield VISIBLE, chat.id)) if returning else None
        yield from erase_content(chat._db, [chat.id])
        head.message_count, head.pinned_digest, head.derived_title = 0, None, None
        head.visible = reopen([], head.last_position)
        return shown

    return (yield from change(chat, body, lambda: None))


def delete(chat: Handle) -> Plan[bool]:
    """Erase the conversation from every table. True if it existed."""

    def body(head: Head) -> Op[bool]:
        yield from erase_content(chat._db, [chat.id])
        yield Later("DELETE FROM {conversations} WHERE message_key = $1"), chat.id
        return True

    return (yield from change(chat, body, bool))
