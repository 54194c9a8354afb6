"""Adding messages."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Final

from chatkeep._checks import UNSET, Id, check_id
from chatkeep._codec import digest, encode_batch
from chatkeep._db.rows import dump_spans, texts
from chatkeep._db.titles import derive_title
from chatkeep._db.work import Mode, ask
from chatkeep._ops.batch import MessageLike, as_messages, filed_roles, pin_digest
from chatkeep._ops.compact import compact, trim_ahead
from chatkeep._ops.handle import Handle, new_owner
from chatkeep._ops.head import change
from chatkeep._ops.info import info
from chatkeep._ops.pinning import store_locked
from chatkeep.errors import DatabaseError
from chatkeep.message import Message
from chatkeep.overflow import Trim, log_not_compacted
from chatkeep.plans import Plan

_COUNT: Final = """
    message_count = c.message_count + $5, last_position = c.last_position + $5,
    derived_title = coalesce(c.derived_title, $4)
"""
_MAY_WRITE: Final = "($3 OR c.user_id IS NOT DISTINCT FROM $2)"
# The sets advance together, and the shorter is padded: only the first row gets the token.
_THEN_INSERT: Final = """
    added AS (
        INSERT INTO {messages} (message_key, position, message_role, message_json, write_token)
        SELECT $1, generate_series(last_position - $5 + 1, last_position),
            unnest(string_to_array($6::text, ',')), unnest($7::text[]), unnest(ARRAY[$8::bigint])
        FROM head WHERE $5 > 0
    )
    SELECT message_count FROM head
"""
# The upsert locks the conversation's row before any id is drawn, so batches stay whole and ids
# follow commit order. It returns no row for a conversation of another user. The time is the
# statement's, since the caller's transaction may have begun long ago.
_APPEND: Final = f"""
    WITH head AS (
        INSERT INTO {{conversations}} AS c
            (message_key, user_id, derived_title, message_count, last_position,
             created_at, updated_at, active_hour)
        VALUES ($1, $2, $4, $5, $5, statement_timestamp(), statement_timestamp(),
            date_bin('1 hour', statement_timestamp(), TIMESTAMPTZ 'epoch'))
        ON CONFLICT (message_key) DO UPDATE SET {_COUNT},
            updated_at = excluded.updated_at, active_hour = excluded.active_hour
        WHERE {_MAY_WRITE} RETURNING message_count, last_position
    ), {_THEN_INSERT}
"""
# Null for no rows, which `greatest` passes over. Citus refuses a clock inside a CASE.
_NOW_IF_ANY: Final = "statement_timestamp() + CASE WHEN $5 > 0 THEN interval '0' END"
_UPDATE: Final = f"""
    UPDATE {{conversations}} c SET {_COUNT},
        updated_at = greatest(updated_at, {_NOW_IF_ANY}),
        active_hour = greatest(active_hour, date_bin('1 hour', {_NOW_IF_ANY}, 'epoch'))
"""
# For the rest of a batch whose system message, $9, may be the one that is pinned already.
_APPEND_IF_PINNED: Final = f"""
    WITH head AS (
        {_UPDATE} WHERE message_key = $1 AND {_MAY_WRITE} AND pinned_digest = $9
        RETURNING message_count, last_position
    ), {_THEN_INSERT}
"""
# Takes the head as it will be, and applies only if nothing has happened since that was worked out.
_APPEND_AND_TRIM: Final = f"""
    WITH head AS (
        {_UPDATE}, visible = $9::text::int8range[], revision = $10, receipts = $11
        WHERE message_key = $1 AND {_MAY_WRITE}
            AND revision + 1 = $10 AND last_position + $5 = $12 AND created_at = $13
        RETURNING message_count, last_position
    ), {_THEN_INSERT}
"""


def add(
    chat: Handle,
    messages: MessageLike | Iterable[MessageLike],
    *,
    idempotency_key: Id | None = None,
    pin_system: bool = True,
) -> Plan[int]:
    """Append one message or several, all or none, and return the transcript's length.

    A batch sent again under the same `idempotency_key` is stored once. With `pin_system=False`
    a system message stays where it is added, instead of replacing the pinned one.
    """
    batch = as_messages(messages)
    rows = encode_batch(batch)
    if idempotency_key is None:
        token = int.from_bytes(os.urandom(8), signed=True)
    else:
        token = digest(b"add:" + check_id(idempotency_key, "idempotency_key").encode())
    # Any other handler is asked after the add, as it may take long or call the store.
    if batch and type(chat.overflow) is Trim:
        total = yield from _store_and_trim(chat, chat.overflow, batch, rows, token)
        if total is not None:
            return total
    total = (yield from _store(chat, batch, rows, token, pin_system)) if batch else None
    if total is None:
        found = yield from info(chat)
        total = found.message_count if found else 0
    if batch and chat.overflow is not None:
        try:
            total += (yield from compact(chat, only_if_over=True)).summary is not None
        except Exception as error:
            # The messages are stored. Raising now would make the caller send them again.
            log_not_compacted(chat.id, error)
    return total


def _store_and_trim(
    chat: Handle, trim: Trim, batch: list[Message], rows: list[bytes], token: int
) -> Plan[int | None]:
    """Both in one commit. None if it has done neither."""
    roles = [message.role for message in batch]
    if "system" in roles or (head := (yield from trim_ahead(chat, trim, rows))) is None:
        return None
    trimmed = dump_spans(head.visible), head.revision, head.receipts
    more = *trimmed, head.last_position, head.created_at
    return (
        yield from _send(chat, _APPEND_AND_TRIM, derive_title(batch), roles, rows, token, *more)
    )


def _store(
    chat: Handle, batch: list[Message], rows: list[bytes], token: int, pin_system: bool
) -> Plan[int | None]:
    """The transcript's length, or None if this batch was stored before."""
    title = derive_title(batch)
    roles = [message.role for message in batch]
    pins: dict[int, int | None] = {}
    expected: set[int | None] = set()
    statement, sent_roles, sent_rows = _APPEND, roles, rows
    if "system" in roles:
        roles = sent_roles = filed_roles(batch)
        pins = {n: pin_digest(m) for n, m in enumerate(batch) if pin_system and m.pinnable}
    if pins:
        statement, expected = _APPEND_IF_PINNED, set(pins.values())
        sent_roles = [role for number, role in enumerate(roles) if number not in pins]
        sent_rows = [row for number, row in enumerate(rows) if number not in pins]
    if len(expected) <= 1:
        total = yield from _send(chat, statement, title, sent_roles, sent_rows, token, *expected)
        if total is not None:
            return total
    return (yield from change(chat, partial(store_locked, chat, roles, rows, pins, title, token)))


def _send(
    chat: Handle,
    statement: str,
    title: str | None,
    roles: list[str],
    rows: list[bytes],
    token: int,
    *more: object,
) -> Plan[int | None]:
    """The transcript's length, or None if the statement's condition fails or the token is taken."""
    request = (
        *(statement, chat.id, new_owner(chat), chat.user_id is UNSET, title),
        *(len(rows), ",".join(roles), texts(rows), token, *more),
    )
    try:
        found = yield from chat._db.run(partial(ask, request), Mode.WRITE)
    except DatabaseError as error:
        # By name, since Citus may not pass the error's code on.
        if "_token_uidx" not in str(error) and error.sqlstate != "23505":
            raise
        return None
    return found.value() if found else None
