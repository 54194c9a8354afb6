"""Awkward values and ids, a statement that fails, and a corrupt row."""

import math
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest

from chatkeep import CorruptMessage, DatabaseError, InvalidInput, Message
from tests.support.ways import transcript

TEXT = "NUL \0, a lone \ud83d, 'quotes' \\u0000 %s $1 {messages} 😀"
VALUES = {
    "z": 2**80,
    "bytes": b"\xff\0",
    "time": datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
    "uuid": UUID(int=7),
    "price": Decimal("1.10"),
    "a": [-math.inf, math.nan, TEXT],
}


def test_awkward_values_read_back_equal(way, store):
    way(store).add("k", TEXT, extra=VALUES)
    reader = way(store)
    assert reader.read("k") == [TEXT]
    # By repr, which also compares NaN, the order of keys and a Decimal's digits.
    assert repr(reader.extras("k")) == repr([VALUES])


def test_any_text_is_an_id_and_the_rest_are_refused(way, store):
    door, keys = way(store), ["ticket:8841", "Ticket:8841", " ", "'; --%_", "票", "x" * 1000]
    for key in keys:
        door.add(key, key)
    assert [door.read(key) for key in keys] == [[key] for key in keys]
    for key, cause in [("", "non-empty"), ("a\0b", "NUL"), ("x" * 100_000, "limit")]:
        with pytest.raises(InvalidInput, match=cause):
            door.add(key, "refused")
    assert sorted(store.conversation_ids()) == sorted(keys)


def test_calls_work_after_a_statement_has_failed(way, backends, sql, open_store):
    sql("ALTER TABLE chat_messages ADD CONSTRAINT polite CHECK (message_json !~ 'rude')")
    door = way(open_store(backends.url, pool_size=1))
    door.add("k", "first")
    for write in (door.add, door.replace):
        with pytest.raises(DatabaseError, match="polite") as raised:
            write("k", "rude")
        assert "rude" not in str(raised.value)
        assert backends.states() == ["idle"]
    door.add("k", "second")
    assert door.read("k") == transcript(door.store, "k") == ["first", "second"]


@pytest.fixture
def corrupt(store, sql):
    """Spoils the row with a given text, and returns its id."""
    spoil = "UPDATE chat_messages SET message_json = '{oops' WHERE message_json ~ %s RETURNING id"
    return lambda text: sql(spoil, text)[0][0]


def test_a_corrupt_row_is_named_and_can_be_removed(way, store, corrupt):
    way(store).add("k", "first", "spoilt")
    row_id, door, chat = corrupt("spoilt"), way(store), store.conversation("k")
    with pytest.raises(CorruptMessage, match=rf"\b{row_id}\b") as raised:
        door.read("k")
    assert raised.value.row_id == row_id
    # A graph reads its thread before it writes, so its way to append is the core.
    chat.add(Message("user", "next")) if hasattr(door, "graph") else door.add("k", "next")
    assert chat.remove(row_id)
    assert door.read("k") == ["first", "next"]
