"""Storing a checkpoint or a task's result, with the messages that are new in it.

The usual write is one statement, which applies only if the conversation is as the ledger last saw
it, and takes along the writes that wait behind it. Otherwise the same draft is made again under
the conversation's lock.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final

from chatkeep._checks import UNSET
from chatkeep._codec import decode
from chatkeep._db.rows import load_spans
from chatkeep._db.wire import Mode, Op
from chatkeep._ops.batch import pin_digest
from chatkeep._ops.handle import Handle
from chatkeep._ops.head import Head, change, pin
from chatkeep.agents.changes import IF_UNCHANGED, LOCKED, Change, prepare, statement
from chatkeep.agents.drafting import Drafting
from chatkeep.agents.ledger import Ledger, View
from chatkeep.agents.records import Draft, Write
from chatkeep.errors import Unavailable
from chatkeep.plans import Plan

_LATEST: Final = """
    SELECT state_id, listed::text FROM {states} WHERE message_key = $1 AND namespace = ''
    ORDER BY state_id DESC LIMIT 1
"""
_MESSAGE_AT: Final = (
    "SELECT message_json, id FROM {messages} WHERE message_key = $1 AND position = $2"
)


@dataclass(slots=True, eq=False)
class _Job:
    chat: Handle
    draft: Callable[[Drafting], Draft]
    state_id: str | None
    after: str | None
    starts_run: bool
    starts_thread: bool
    done: bool = False


def save(
    chat: Handle,
    ledger: Ledger,
    draft: Callable[[Drafting], Draft],
    *,
    learn: Callable[[], Plan[None]],
    state_id: str | None = None,
    after: str | None = None,
    starts_run: bool = False,
    starts_thread: bool = False,
) -> Plan[None]:
    """Store what `draft` returns, all or nothing. It may be called more than once.

    `state_id` names the draft's checkpoint, if it has one. Calls take effect in the order that
    they were made, which is then the transcript's, but not before the checkpoint named by
    `after`: a framework's threads can hand a result over ahead of the step that led to it.
    `learn` fills a ledger that knows nothing of the conversation.

    At the start of a run, a message that the run has seen to be erased is new input. At the start
    of a thread, so is any erased message.
    """
    job = _Job(chat, draft, state_id, after, starts_run, starts_thread)

    def in_turn() -> Plan[None]:
        if ledger.head is None and not job.done:
            yield from learn()
        while not job.done:
            jobs = _next_batch(ledger, job)
            try:
                yield from _write(ledger, chat, jobs)
            except Exception as error:
                if jobs == [job] or isinstance(error, Unavailable):
                    raise
                # The fault may be another job's, which will meet it in its own turn.
                yield from _write(ledger, chat, [job])

    ledger.waiting.append(job)
    try:
        if after is not None:
            yield from ledger.until_stored(after)
            job.after = None
        if not job.done:
            yield from ledger.in_turn(in_turn(), chat._db.timeout + chat._db.retry_for)
    finally:
        ledger.waiting.remove(job)


def _next_batch(ledger: Ledger, own: _Job) -> list[_Job]:
    """As many waiting jobs as one statement can hold: one user's, with at most one checkpoint."""
    waiting = [j for j in list(ledger.waiting) if not j.done and j.chat.user_id == own.chat.user_id]
    jobs: list[_Job] = []
    state_id = None
    for job in waiting:
        if job.after is None or ledger.is_stored(job.after):
            if state_id and job.state_id:
                break
            jobs.append(job)
            state_id = state_id or job.state_id
    return jobs + [job for job in waiting if state_id and job.after == state_id and job not in jobs]


def _write(ledger: Ledger, chat: Handle, jobs: list[_Job]) -> Plan[None]:
    view, hoped, tries = ledger.view, None, 0
    if view and view.head == ledger.head and chat.user_id in (UNSET, view.head.user_id):
        hoped = _change(ledger, jobs, view, replace(view.head))
        hoped.after.head.sign()

    def in_one_statement() -> Op[bool]:
        nonlocal tries
        assert view and hoped
        tries += 1
        expected = view.head.receipts, view.head.last_position, view.head.created_at
        values = *hoped.after.head.changes(), *expected
        return bool((yield statement(chat, IF_UNCHANGED, values, hoped.inserts)))

    def under_lock(head: Head) -> Op[Change]:
        if hoped and tries > 1 and head.includes(hoped.after.head):
            return hoped  # only its reply was lost
        yield from ledger.catch_up(chat, replace(head))
        latest_id, listed = next(iter((yield _LATEST, chat.id).all()), ("", ""))
        now = View(replace(head), latest_id, load_spans(listed), frozenset())
        made = _change(ledger, jobs, now, head)
        yield statement(chat, LOCKED, (), made.inserts)
        if made.moves_first_message:
            first = head.visible[0].start
            found = (yield _MESSAGE_AT, chat.id, first).all()
            digests = (pin_digest(decode(text.encode(), row_id)) for text, row_id in found)
            yield from pin(chat, head, first, next(digests, None))
        return made

    made = None
    if hoped and not hoped.moves_first_message:
        made = hoped if (yield from chat._db.run(in_one_statement, Mode.WRITE)) else None
    made = made or (yield from change(chat, under_lock))
    ledger.head, ledger.view = made.after.head, made.after
    ledger.positions.update(made.drafting.added)
    ledger.erased.difference_update(made.drafting.added)
    ledger.tentative |= chat._db.source.in_callers_transaction()
    for job in jobs:
        job.done = True
    ledger.note_stored(job.state_id for job in jobs if job.state_id)


def _change(ledger: Ledger, jobs: list[_Job], view: View, head: Head) -> Change:
    drafting, whole = Drafting(ledger, view), Draft()
    writes: dict[tuple[str, str, str, int], Write] = {}
    for job in jobs:
        gone = ledger.shown_gone if job.starts_run else ()
        drafting.forgiven = ledger.erased if job.starts_thread else gone
        draft = job.draft(drafting)
        whole.values |= draft.values
        if draft.state is not None:
            whole.state, whole.seen = draft.state, draft.seen
        for write in draft.writes:
            key = write.namespace, write.state_id, write.task_id, write.number
            if write.number < 0 or key not in writes:
                writes[key] = write
    whole.writes = list(writes.values())
    return prepare(drafting, whole, view, head)
