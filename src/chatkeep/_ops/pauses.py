"""Pause state: one value for each conversation, in the checkpoint table."""

from typing import Any, Final

from chatkeep._codec import decode_value, encode_value
from chatkeep._db import schema
from chatkeep._db.database import Database
from chatkeep._db.work import Later, Mode, Op
from chatkeep._ops.handle import Handle, check_owner
from chatkeep._ops.head import Head, change
from chatkeep.errors import InvalidInput
from chatkeep.plans import Plan

_GET: Final = """
    SELECT c.user_id, (SELECT approval_json FROM {pauses} WHERE session_id = $1)
    FROM {conversations} c WHERE c.message_key = $1
"""
_PUT: Final = Later("""
    INSERT INTO {pauses} (session_id, approval_json) VALUES ($1, $2)
    ON CONFLICT (session_id) DO UPDATE
    SET approval_json = excluded.approval_json, updated_at = excluded.updated_at
""")
_TAKE: Final = "DELETE FROM {pauses} WHERE session_id = $1 RETURNING approval_json"


def has_pause_table(db: Database) -> Op[bool]:
    # Only its presence is remembered: another process may create it at any time.
    if not db.has_pauses:
        db.has_pauses = yield from schema.has_pauses(db.tables)
    return db.has_pauses


def need_pause_table(db: Database) -> Op[None]:
    if not (yield from has_pause_table(db)):
        raise (yield from schema.inspect(db.tables)).pauses_error()


def read_pause_and_owner(chat: Handle) -> Op[tuple[Any, str | None]]:
    yield from need_pause_table(chat._db)
    rows = yield _GET, chat.id
    if not rows:
        return None, None
    check_owner(chat, rows.value())
    return _decode(chat, rows.value(1)), rows.value()


def read_pause(chat: Handle) -> Op[Any]:
    return (yield from read_pause_and_owner(chat))[0]


def write_pause(chat: Handle, state: Any) -> Op[None]:
    yield from need_pause_table(chat._db)
    if state is None:
        yield Later(_TAKE), chat.id
    else:
        yield _PUT, chat.id, encode_value(state, "state")


def _decode(chat: Handle, text: str | None) -> Any:
    return None if text is None else decode_value(text, f"pause state of {chat.id!r}")


def put_checkpoint(chat: Handle, state: Any) -> Plan[None]:
    """Store the conversation's pause state, in place of any other."""
    if state is None:
        raise InvalidInput("pause state cannot be None; remove_checkpoint() removes it")
    yield from change(chat, lambda head: write_pause(chat, state))


def get_checkpoint(chat: Handle) -> Plan[Any]:
    """The pause state, or None."""
    return (yield from chat._db.run(lambda: read_pause(chat), Mode.READ))


def _take(chat: Handle, read: bool) -> Plan[Any]:
    def body(head: Head) -> Op[Any]:
        rows = yield _TAKE, chat.id
        # A worker that polls for a pause must not keep the conversation from going idle.
        head.active = bool(rows)
        return _decode(chat, rows.value() if rows else None) if read else bool(rows)

    yield from chat._db.run(lambda: need_pause_table(chat._db), Mode.READ)
    return (yield from change(chat, body, lambda: None))


def take_checkpoint(chat: Handle) -> Plan[Any]:
    """Remove and return the pause state. Of several takers one gets it, and the rest None."""
    return (yield from _take(chat, read=True))


def remove_checkpoint(chat: Handle) -> Plan[bool]:
    """Remove the pause state. True if there was one."""
    return bool((yield from _take(chat, read=False)))
