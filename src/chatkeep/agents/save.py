"""Storing a checkpoint or a task's result, with the messages that are new in it.

The usual write is one statement, which applies only if the conversation is as the ledger last saw
it. Otherwise the same draft is made again under the conversation's lock.
"""

import re
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any, Final

from chatkeep._checks import MAX_BATCH_BYTES, UNSET, check_text
from chatkeep._codec import decode, encode_batch
from chatkeep._db.rows import bigints, blobs, dump_spans, load_spans, texts
from chatkeep._db.spans import close, reopen
from chatkeep._db.titles import derive_title
from chatkeep._db.wire import Mode, Op
from chatkeep._ops.batch import filed_roles, pin_digest
from chatkeep._ops.handle import Handle
from chatkeep._ops.head import SAVE, Head, change, pin
from chatkeep.agents.ledger import Ledger, View
from chatkeep.agents.records import Draft
from chatkeep.agents.visible import merge
from chatkeep.errors import InvalidInput
from chatkeep.message import Message
from chatkeep.plans import Plan

_IF_UNCHANGED: Final = (
    f"{SAVE} AND receipts = ? AND last_position = ? AND created_at = ? RETURNING 1"
)
_LOCKED: Final = "SELECT 1 FROM {conversations} WHERE message_key = $1"
_MESSAGES: Final = """
    INSERT INTO {messages} (message_key, position, message_role, message_json)
    SELECT $1, ?::bigint + n, role, json
    FROM head, unnest(?::text[], ?::text[]) WITH ORDINALITY AS batch (role, json, n)
"""
_STATE: Final = """
    INSERT INTO {states} (message_key, namespace, state_id, parent_id, run_id, needs_parent,
        listed, mentioned, value_ids, body)
    SELECT $1, ?::text, ?::text, ?::text, ?::text, ?::boolean,
        ?::text::int8range[], ?::text::int8range[], ?::text[], ?::bytea
    FROM head
    ON CONFLICT (message_key, namespace, state_id) DO UPDATE SET
        run_id = excluded.run_id, needs_parent = excluded.needs_parent, listed = excluded.listed,
        mentioned = excluded.mentioned, value_ids = excluded.value_ids, body = excluded.body
"""
_WRITES: Final = """
    INSERT INTO {state_writes} (message_key, namespace, state_id, task_id, number, mentioned, body)
    SELECT $1, namespace, state_id, task_id, number, mentioned::int8range[], body
    FROM head, unnest(?::text[], ?::text[], ?::text[], ?::bigint[], ?::text[], ?::bytea[])
        AS batch (namespace, state_id, task_id, number, mentioned, body)
    ON CONFLICT (message_key, namespace, state_id, task_id, number) DO UPDATE
    SET mentioned = excluded.mentioned, body = excluded.body WHERE excluded.number < 0
"""
_VALUES: Final = """
    INSERT INTO {state_values} (message_key, value_id, body)
    SELECT $1, value_id, body FROM head, unnest(?::text[], ?::bytea[]) AS batch (value_id, body)
    ON CONFLICT DO NOTHING
"""
_LATEST: Final = """
    SELECT state_id, listed::text FROM {states} WHERE message_key = $1 AND namespace = ''
    ORDER BY state_id DESC LIMIT 1
"""
_MESSAGE_AT: Final = (
    "SELECT message_json, id FROM {messages} WHERE message_key = $1 AND position = $2"
)


def check_name(name: str) -> None:
    if name:
        check_text(name, "a checkpoint's id, namespace, task id or run id")


class Drafting:
    """Gives a draft the positions of its messages, and keeps those that are new."""

    def __init__(self, ledger: Ledger, view: View, forgiven: set[Hashable]) -> None:
        self._ledger = ledger
        self._view = view
        self._forgiven = forgiven
        self.added: dict[Hashable, int] = {}
        self.messages: list[Message] = []

    def positions(self, keys: Sequence[Hashable], build: Callable[[int], Message]) -> list[int]:
        """The position of each key's message, which `build` makes if it is new. 0 if erased."""
        known = self._ledger.positions.get
        positions = [known(key, 0) for key in keys]
        index = -1
        for _ in range(positions.count(0)):
            index = positions.index(0, index + 1)
            key = keys[index]
            if key not in self.added and (key in self._forgiven or key not in self._ledger.erased):
                self.messages.append(build(index))
                self.added[key] = self._view.head.last_position + len(self.messages)
            positions[index] = self.added.get(key, 0)
        return positions

    def holds(self, value_id: str) -> bool:
        """Whether a large value is sure to be stored already."""
        return value_id in self._view.value_ids


@dataclass(slots=True)
class _Change:
    drafting: Drafting
    after: View
    inserts: dict[str, tuple[Any, ...]]
    moves_first_message: bool


def save(
    chat: Handle,
    ledger: Ledger,
    draft: Callable[[Drafting], Draft],
    *,
    starts_run: bool = False,
    starts_thread: bool = False,
) -> Plan[None]:
    """Store what `draft` returns, all or nothing. It may be called more than once.

    At the start of a run, a message that the run has seen to be erased is new input. At the start
    of a thread, so is any erased message.
    """
    sent: list[_Change] = []

    def prepare(view: View, head: Head) -> _Change:
        forgiven = ledger.erased if starts_thread else ledger.shown_gone if starts_run else set()
        drafting = Drafting(ledger, view, forgiven)
        return _prepare(drafting, draft(drafting), view, head)

    def in_one_statement(view: View, made: _Change) -> Op[bool]:
        sent.append(made)
        expected = view.head.receipts, view.head.last_position, view.head.created_at
        values = *made.after.head.changes(), *expected
        return bool((yield _statement(chat, _IF_UNCHANGED, values, made.inserts)))

    def under_lock(head: Head) -> Op[_Change]:
        if len(sent) > 1 and head.includes(sent[0].after.head):
            return sent[0]  # only its reply was lost
        yield from ledger.catch_up(chat, copy(head))
        latest_id, listed = next(iter((yield _LATEST, chat.id).all()), ("", ""))
        made = prepare(View(copy(head), latest_id, load_spans(listed), frozenset()), head)
        yield _statement(chat, _LOCKED, (), made.inserts)
        if made.moves_first_message:
            first = head.visible[0].start
            found = (yield _MESSAGE_AT, chat.id, first).all()
            digests = (pin_digest(decode(text.encode(), row_id)) for text, row_id in found)
            yield from pin(chat, head, first, next(digests, None))
        return made

    def write() -> Plan[None]:
        view, made = ledger.view, None
        if view and view.head == ledger.head and chat.user_id in (UNSET, view.head.user_id):
            hoped = prepare(view, copy(view.head))
            hoped.after.head.sign()
            if not hoped.moves_first_message and (
                yield from chat._db.run(lambda: in_one_statement(view, hoped), Mode.WRITE)
            ):
                made = hoped
        made = made or (yield from change(chat, under_lock))
        ledger.head, ledger.view = made.after.head, made.after
        ledger.positions.update(made.drafting.added)
        ledger.erased.difference_update(made.drafting.added)
        ledger.tentative |= chat._db.source.in_callers_transaction()

    yield from ledger.in_turn(write(), chat._db.timeout + chat._db.retry_for)


def _prepare(drafting: Drafting, draft: Draft, view: View, head: Head) -> _Change:
    """The rows to insert. `head` becomes the conversation's row as it will be after them."""
    inserts: dict[str, tuple[Any, ...]] = {}
    shown = showing = close(head.visible, head.last_position)
    latest_id, listed, state, writes = view.latest_id, view.listed, draft.state, draft.writes
    if new := drafting.messages:
        inserts[_MESSAGES] = head.last_position, texts(filed_roles(new)), texts(encode_batch(new))
        head.take_positions(len(new))
        head.derived_title = head.derived_title or derive_title(new)
    if state is not None:
        names = state.namespace, state.id, state.parent_id, state.run_id
        for name in filter(None, names):
            check_name(name)
        spans = dump_spans(state.listed), dump_spans(state.mentioned)
        inserts[_STATE] = *names, state.needs_parent, *spans, texts(state.value_ids), state.body
        if not state.namespace and state.id >= latest_id:
            showing = merge(shown, listed, state.listed, draft.seen, state.parent_id == latest_id)
            latest_id, listed = state.id, state.listed
    if writes:
        for name in (writes[0].namespace, writes[0].state_id, writes[0].task_id):
            check_name(name)
        inserts[_WRITES] = (
            texts([write.namespace for write in writes]),
            texts([write.state_id for write in writes]),
            texts([write.task_id for write in writes]),
            bigints([write.number for write in writes]),
            texts([dump_spans(write.mentioned) for write in writes]),
            blobs([write.body for write in writes]),
        )
    if draft.values:
        inserts[_VALUES] = texts(draft.values), blobs(list(draft.values.values()))
    size = sum(len(value) for row in inserts.values() for value in row if isinstance(value, bytes))
    if size > MAX_BATCH_BYTES:
        raise InvalidInput(f"the agent's state is past the limit of {MAX_BATCH_BYTES // 2**20} MiB")
    head.visible = reopen(showing, head.last_position)
    held = frozenset(state.value_ids) if state and not state.namespace else view.value_ids
    after = View(head, latest_id, listed, held.union(draft.values))
    moved = [span.start for span in shown[:1]] != [span.start for span in showing[:1]]
    return _Change(drafting, after, inserts, moved)


def _statement(
    chat: Handle, guard: str, guard_values: tuple[Any, ...], inserts: dict[str, tuple[Any, ...]]
) -> tuple[Any, ...]:
    values = [value for row in inserts.values() for value in row]
    return _combine(guard, *inserts), chat.id, *guard_values, *values


@cache
def _combine(guard: str, *inserts: str) -> str:
    """One statement of the parts, with each `?` numbered after the guard's own parameters."""
    parts = "".join(f", insert_{n} AS ({insert})" for n, insert in enumerate(inserts))
    numbers = iter(range(max(map(int, re.findall(r"\$(\d+)", guard))) + 1, 100))
    sql = f"WITH head AS ({guard}){parts} SELECT 1 FROM head"
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
