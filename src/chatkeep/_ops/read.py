"""Reading messages."""

from functools import partial
from typing import Final

from chatkeep._checks import check_count
from chatkeep._codec import decode_all
from chatkeep._db.rows import Rows
from chatkeep._db.work import Mode, ask
from chatkeep._ops.cursors import read_cursor, write_cursor
from chatkeep._ops.handle import Handle, check_owner
from chatkeep.errors import InvalidInput
from chatkeep.message import Message
from chatkeep.plans import Plan
from chatkeep.records import Page

# Every statement that reads messages starts with these five columns, and returns one row with
# no message for a conversation that has none.
COLUMNS: Final = "c.user_id, m.message_json, m.id, m.position, m.created_at"
# A lateral subquery with its own ORDER BY is run once for each range, in turn, so the rows
# arrive in order without a sort.
SPAN: Final = """
    SELECT * FROM {messages} WHERE message_key = $1
    AND position >= lower(span) AND position < upper(span)
"""
FROM_VISIBLE: Final = f"""
    FROM {{conversations}} c LEFT JOIN LATERAL (
        SELECT m.* FROM unnest(c.visible) AS span, LATERAL ({SPAN} ORDER BY position, id) m
    ) m ON true
    WHERE c.message_key = $1
"""
ERA: Final = "c.created_at, c.last_position - c.message_count"
VISIBLE: Final = f"SELECT {COLUMNS} {FROM_VISIBLE}"
_VISIBLE_BARE: Final = f"SELECT c.user_id, m.message_json, m.id {FROM_VISIBLE}"
TRANSCRIPT: Final = f"""
    SELECT {COLUMNS}, m.position <@ c.visible AS shown
    FROM (SELECT user_id, (SELECT range_agg(span) FROM unnest(visible) span) AS visible
          FROM {{conversations}} WHERE message_key = $1 OFFSET 0) c
    LEFT JOIN LATERAL (
        SELECT * FROM {{messages}} WHERE message_key = $1 AND (position, id) > ($2, $3)
        ORDER BY position, id LIMIT $4
    ) m ON true
"""
PINNED: Final = f"""
    SELECT {COLUMNS} FROM {{conversations}} c
    LEFT JOIN {{messages}} m
        ON m.message_key = c.message_key AND m.message_key = $1 AND m.message_role = 'system'
    WHERE c.message_key = $1
"""


def select(chat: Handle, *statement: object) -> Plan[Rows]:
    """Run a statement whose first column is the conversation's owner."""
    rows = yield from chat._db.run(partial(ask, statement), Mode.READ)
    if rows:
        check_owner(chat, rows.value())
    return rows


def read_bare(rows: Rows) -> list[Message]:
    if not rows or rows.value(2) is None:
        return []
    return decode_all(rows.raw(1), lambda: rows.column(2))


def read_stamped(rows: Rows) -> list[Message]:
    found = read_bare(rows)
    stamps = zip(found, rows.column(2), rows.column(3), rows.column(4), strict=False)
    for message, row_id, position, created_at in stamps:
        message.id, message.position, message.created_at = row_id, position, created_at
    return found


def read_transcript(rows: Rows) -> list[Message]:
    found = read_stamped(rows)
    for message, shown in zip(found, rows.column(5), strict=False):
        message.compacted = not shown
    return found


def messages(
    chat: Handle,
    *,
    include_compacted: bool = False,
    limit: int | None = None,
    after: str | None = None,
    stamped: bool = True,
) -> Plan[Page[Message]]:
    """What the agent sees now, or with `include_compacted` the transcript, in the order written.

    The transcript can be read `limit` at a time. `stamped=False` leaves out each message's
    `id`, `position` and `created_at`, which is faster.
    """
    if not include_compacted:
        if limit is not None or after is not None:
            raise InvalidInput("only the transcript is paged; pass include_compacted=True")
        if stamped:
            return Page(read_stamped((yield from select(chat, VISIBLE, chat.id))))
        return Page(read_bare((yield from select(chat, _VISIBLE_BARE, chat.id))))
    start = (0, 0) if after is None else read_cursor(after, tuple[int, int])
    most = None if limit is None else check_count(limit, "limit") + 1
    page = Page(read_transcript((yield from select(chat, TRANSCRIPT, chat.id, *start, most))))
    if len(page) == most:
        page.pop()
        page.next = write_cursor(page[-1].position, page[-1].id)
    return page


def system_message(chat: Handle) -> Plan[Message | None]:
    """The pinned system message."""
    return next(iter(read_stamped((yield from select(chat, PINNED, chat.id)))), None)


def interactive_messages(chat: Handle) -> Plan[list[Message]]:
    """The visible messages that are not system messages."""
    return [message for message in (yield from messages(chat)) if message.role != "system"]
