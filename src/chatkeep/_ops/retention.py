"""Erasing many conversations, a few at a time."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final

from chatkeep._checks import Id, check_id
from chatkeep._db.rows import texts
from chatkeep._db.work import Mode, Op
from chatkeep._ops.erase import erase_content
from chatkeep._ops.handle import Catalog
from chatkeep.errors import InvalidInput
from chatkeep.plans import Plan
from chatkeep.records import Erased

_CONVERSATIONS_PER_BATCH: Final = 100
_MESSAGES_PER_BATCH: Final = 5000
_ANY_LEFT: Final = "SELECT 1 FROM {conversations} WHERE message_key = ANY($1::text[]) LIMIT 1"


def delete_user(store: Catalog, user_id: Id, *, dry_run: bool = False) -> Plan[Erased]:
    """Erase every conversation of a user from every table."""
    return (yield from _erase(store, "user_id = $1", check_id(user_id, "user_id"), dry_run))


def purge(store: Catalog, *, idle_for: timedelta, dry_run: bool = False) -> Plan[Erased]:
    """Erase every conversation that nobody has written to for `idle_for`."""
    cutoff = yield from idle_since(store, idle_for)
    return (yield from _erase(store, "updated_at < $1", cutoff, dry_run))


def idle_since(store: Catalog, idle_for: timedelta) -> Plan[datetime]:
    if not isinstance(idle_for, timedelta) or idle_for < timedelta(0):
        raise InvalidInput("idle_for must be a timedelta that is not negative")

    def servers_time() -> Op[datetime]:
        now: datetime = (yield ("SELECT statement_timestamp()",)).value()
        return now

    now = yield from store._db.run(servers_time, Mode.READ)
    return now - min(idle_for, now - datetime.min.replace(tzinfo=UTC))


def _erase(store: Catalog, condition: str, value: object, dry_run: bool) -> Plan[Erased]:
    after, batch = "", list[str]()
    # What the last try at this batch erased. It may have committed, and its reply been lost.
    tried: list[tuple[list[str], int]] = []

    def find() -> Op[list[tuple[Any, ...]]]:
        rows = yield (
            f"""SELECT message_key, message_count FROM {{conversations}}
            WHERE {condition} AND message_key > $2 ORDER BY message_key LIMIT $3""",
            *(value, after, _CONVERSATIONS_PER_BATCH),
        )
        return rows.all()

    def erase() -> Op[tuple[int, int]]:
        # The condition is checked again under each row's lock, so a conversation that has been
        # written to since it was found survives whole.
        rows = yield (
            f"""DELETE FROM {{conversations}} WHERE {condition} AND message_key = ANY($2::text[])
            RETURNING message_key""",
            *(value, texts(batch)),
        )
        if rows:
            keys = rows.column(0)
            tried[:] = [(keys, (yield from erase_content(store._db, keys, counted=True)))]
        elif not tried or (yield _ANY_LEFT, texts(tried[0][0])):
            return 0, 0
        return len(tried[0][0]), tried[0][1]

    conversations = messages = 0
    while found := (yield from store._db.run(find, Mode.READ)):
        batch, size = [], 0
        tried.clear()
        for after, count in found:
            batch.append(after)
            size += count
            if size >= _MESSAGES_PER_BATCH:
                break
        erased = (
            (len(batch), size) if dry_run else (yield from store._db.run(erase, Mode.TRANSACTION))
        )
        conversations, messages = conversations + erased[0], messages + erased[1]
    return Erased(conversations, messages)
