"""Appending under the lock, for a batch that may change the pinned system message."""

from chatkeep._db.spans import close, reopen, without
from chatkeep._db.work import Op
from chatkeep._ops.batch import pin_digest
from chatkeep._ops.handle import Handle
from chatkeep._ops.head import HAS_TOKEN, Head, insert, pin
from chatkeep._ops.read import PINNED, read_stamped
from chatkeep.errors import CorruptMessage


def store_locked(
    chat: Handle,
    roles: list[str],
    rows: list[bytes],
    pins: dict[int, int | None],
    title: str | None,
    token: int,
    head: Head,
) -> Op[int | None]:
    """The transcript's length, or None if `token` is taken. `pins` has each candidate's digest."""
    if (yield HAS_TOKEN, chat.id, token):
        head.active = False
        return None
    pinned_at, pinned = yield from _read_pinned(chat)
    kept: list[int] = []
    for number in range(len(rows)):
        if number in pins:
            if pins[number] == pinned:
                continue
            if pinned_at:
                head.visible = without(head.visible, pinned_at)
            pinned_at, pinned = head.last_position + len(kept) + 1, pins[number]
        kept.append(number)
    added = yield from insert(chat, head, [roles[n] for n in kept], [rows[n] for n in kept], token)
    if pinned_at in added:
        rest = close(without(head.visible, pinned_at), head.last_position)
        head.visible = reopen([range(pinned_at, pinned_at + 1), *rest], head.last_position)
    yield from pin(chat, head, pinned_at, pinned)
    head.derived_title = head.derived_title or title
    return head.message_count


def _read_pinned(chat: Handle) -> Op[tuple[int, int | None]]:
    rows = yield PINNED, chat.id
    if not rows or rows.value(2) is None:
        return 0, None
    try:
        return rows.value(3), pin_digest(read_stamped(rows)[0])
    except CorruptMessage:
        return rows.value(3), 0
