"""A conversation's own row, and the transaction that changes a conversation under its lock."""

import os
from collections.abc import Callable, Sequence
from copy import copy
from datetime import datetime
from typing import Any, Final, TypeVar

from msgspec import Struct

from chatkeep._codec import encode_batch
from chatkeep._db.rows import dump_spans, load_spans, texts
from chatkeep._db.spans import close, reopen
from chatkeep._db.titles import derive_title
from chatkeep._db.work import Later, Mode, Op
from chatkeep._ops.batch import filed_roles
from chatkeep._ops.handle import Handle, check_owner, new_owner
from chatkeep.errors import ChatkeepError
from chatkeep.message import Message
from chatkeep.plans import Plan

T = TypeVar("T")

_RECEIPT_BYTES: Final = 4
_RECEIPTS_KEPT: Final = 64

HEAD_COLUMNS: Final = """user_id, created_at, message_count, last_position, visible::text,
    pinned_digest, derived_title, revision, receipts"""
_LOCK: Final = f"SELECT {HEAD_COLUMNS} FROM {{conversations}} WHERE message_key = $1 FOR UPDATE"
_CREATE: Final = f"""
    WITH created AS (
        INSERT INTO {{conversations}} (message_key, user_id, created_at)
        VALUES ($1, $2, statement_timestamp()) ON CONFLICT DO NOTHING RETURNING *
    )
    SELECT {HEAD_COLUMNS} FROM created
"""
# The clock stays outside the CASE, where Citus refuses it. `greatest` passes over a null.
_ACTIVE_AT: Final = "statement_timestamp() + CASE WHEN $9 THEN interval '0' END"
# Takes $1 to $9: the key, then `Head.changes`.
SAVE: Final = Later(f"""
    UPDATE {{conversations}} SET message_count = $2, last_position = $3,
        visible = $4::text::int8range[], pinned_digest = $5, derived_title = $6,
        revision = $7, receipts = $8,
        updated_at = greatest(updated_at, {_ACTIVE_AT}),
        active_hour = greatest(active_hour, date_bin('1 hour', {_ACTIVE_AT}, 'epoch'))
    WHERE message_key = $1
""")
_INSERT: Final = Later("""
    INSERT INTO {messages} (message_key, position, message_role, message_json, write_token)
    SELECT $1::text, $2::bigint + n, role, json, CASE WHEN n = 1 THEN $5::bigint END
    FROM unnest($3::text[], $4::text[]) WITH ORDINALITY AS batch (role, json, n)
""")
HAS_TOKEN: Final = "SELECT 1 FROM {messages} WHERE message_key = $1 AND write_token = $2"
_UNPIN: Final = Later("""
    UPDATE {messages} SET message_role = 'user'
    WHERE message_key = $1 AND message_role = 'system' AND position <> $2
""")
_PIN: Final = Later("""
    UPDATE {messages} SET message_role = 'system'
    WHERE message_key = $1 AND position = $2 AND message_role <> 'system'
""")


class Head(Struct):
    user_id: str | None
    created_at: datetime
    message_count: int
    last_position: int
    visible: list[range]
    pinned_digest: int | None
    derived_title: str | None
    # Counts every change but a plain append.
    revision: int
    # A random mark from each of the latest revisions, by which a writer whose reply was lost
    # learns whether it committed.
    receipts: bytes
    # Whether this change counts as activity, for listing and retention.
    active: bool = True

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> "Head":
        head = cls(*row)
        head.visible = load_spans(row[4])
        return head

    @property
    def era(self) -> tuple[datetime, int]:
        """Changes whenever a message is erased."""
        return self.created_at, self.last_position - self.message_count

    def take_positions(self, count: int) -> range:
        self.message_count += count
        self.last_position += count
        return range(self.last_position - count + 1, self.last_position + 1)

    def sign(self) -> None:
        self.revision += 1
        kept = self.receipts[-_RECEIPT_BYTES * (_RECEIPTS_KEPT - 1) :]
        self.receipts = kept + os.urandom(_RECEIPT_BYTES)

    def changes(self) -> tuple[Any, ...]:
        return (
            self.message_count,
            self.last_position,
            dump_spans(self.visible),
            self.pinned_digest,
            self.derived_title,
            self.revision,
            self.receipts,
            self.active,
        )

    def includes(self, signed: "Head") -> bool:
        """Whether the change that `signed` came from was committed."""
        later = self.revision - signed.revision
        if later < 0 or self.created_at != signed.created_at:
            return False
        end = len(self.receipts) - later * _RECEIPT_BYTES
        if end < _RECEIPT_BYTES:
            raise ChatkeepError(
                "the reply to a write was lost, and too many writes have followed to tell "
                "whether it was applied; read the conversation before trying again"
            )
        return self.receipts[end - _RECEIPT_BYTES : end] == signed.receipts[-_RECEIPT_BYTES:]


def lock(chat: Handle, create: bool) -> Op[Head | None]:
    while not (rows := (yield _LOCK, chat.id)):
        if not create:
            return None
        if rows := (yield _CREATE, chat.id, new_owner(chat)):
            break
    head = Head.from_row(rows.all()[0])
    check_owner(chat, head.user_id)
    return head


def change(
    chat: Handle, body: Callable[[Head], Op[T]], missing: Callable[[], T] | None = None
) -> Plan[T]:
    """Run `body` exactly once with the conversation locked, then save what it did to the head.

    A conversation that does not exist is created, unless `missing` gives the result for that.
    """
    sent: list[tuple[Head, T]] = []

    def transaction() -> Op[T]:
        head = yield from lock(chat, create=missing is None)
        for signed, result in sent:
            deleted = missing is not None and (not head or head.created_at != signed.created_at)
            if deleted or (head and head.includes(signed)):
                return result
        if head is None:
            assert missing is not None
            return missing()
        result = yield from body(head)
        head.sign()
        yield SAVE, chat.id, *head.changes()
        sent[:] = [(copy(head), result)]
        return result

    return (yield from chat._db.run(transaction, Mode.TRANSACTION))


def insert(
    chat: Handle, head: Head, roles: list[str], rows: list[bytes], token: int | None = None
) -> Op[range]:
    """Add rows to the transcript, and return their positions."""
    if rows:
        yield _INSERT, chat.id, head.last_position, texts(roles), texts(rows), token
    return head.take_positions(len(rows))


def insert_hidden(
    chat: Handle, head: Head, messages: Sequence[Message], token: int | None = None
) -> Op[None]:
    shown = close(head.visible, head.last_position)
    yield from insert(chat, head, filed_roles(messages), encode_batch(messages), token)
    head.visible = reopen(shown, head.last_position)
    head.derived_title = head.derived_title or derive_title(messages)


def pin(chat: Handle, head: Head, position: int, pinned_digest: int | None) -> Op[None]:
    """Make the row at `position` the pinned one, or with no digest, leave none pinned."""
    if pinned_digest is not None or head.pinned_digest is not None:
        yield _UNPIN, chat.id, 0 if pinned_digest is None else position
    if pinned_digest is not None:
        yield _PIN, chat.id, position
    head.pinned_digest = pinned_digest
