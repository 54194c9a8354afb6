"""A caller's pool or connection: used as it is set up, and handed back as it was."""

import psycopg
import pytest
from psycopg import IsolationLevel
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool, NullConnectionPool

from chatkeep import DatabaseError, InvalidInput, Message, NotOwner, Store, Unavailable
from tests.support.ways import transcript

HELLO = Message("user", "hello")
SETTINGS = """SELECT current_setting('transaction_isolation') AS isolation,
    current_setting('idle_in_transaction_session_timeout') AS patience"""


def serializable(connection):
    connection.isolation_level = IsolationLevel.SERIALIZABLE
    connection.execute("SET default_transaction_isolation = serializable; SET DateStyle = German")
    connection.commit()


@pytest.mark.parametrize("autocommit", [False, True])
def test_a_pool_keeps_its_settings(autocommit, sync_way, backends, open_store, threads):
    options = {"autocommit": autocommit, "row_factory": dict_row}
    with ConnectionPool(backends.url, kwargs=options, configure=serializable, open=False) as pool:
        door = sync_way(open_store(pool))
        list(threads.map(door.add, "k" * 12, "abcdefghijkl"))
        assert sorted(transcript(door.store, "k")) == list("abcdefghijkl")
        door.replace("k", "new")
        assert door.read("k") == ["new"]
        pool.wait()
        assert set(backends.states()) == {"idle"}
        for _ in range(pool.max_size):
            with pool.connection() as connection:
                assert connection.autocommit == autocommit
                found = connection.execute(SETTINGS).fetchone()
                assert found == {"isolation": "serializable", "patience": "0"}


def test_no_call_leaves_a_connection_in_a_transaction(way, backends, open_store):
    store = open_store(backends.url)
    door = way(store)
    for call, *args in [(door.add, "q", "a"), (door.read,), (door.replace, "new")]:
        call("k", *args)
        assert set(backends.states()) == {"idle"}
    with pytest.raises(NotOwner):
        store.conversation("k", "a stranger").clear()
    assert set(backends.states()) == {"idle"}


def test_closing_one_store_leaves_a_shared_pool_to_the_other(way, store, url, open_store):
    with ConnectionPool(url, min_size=1, open=False) as pool:
        staying = way(open_store(pool))
        with Store(pool) as leaving:
            way(leaving).add("k", "first")
        staying.add("k", "second")
        assert staying.read("k") == ["first", "second"]
    with pytest.raises(Unavailable, match="the pool is not open"):
        staying.read("k")


async def test_a_pool_that_keeps_no_connections_works(store, url, open_store):
    with NullConnectionPool(url, open=False) as pool:
        chat = open_store(pool).conversation("k")
        assert (chat.add(HELLO), await chat.aadd(HELLO)) == (1, 2)


async def test_an_async_pool_tells_a_sync_caller_so(url, open_store):
    async with AsyncConnectionPool(url, min_size=1, open=False) as pool:
        with pytest.raises(Unavailable, match="async calls only"):
            open_store(pool).conversation("k").messages()


def test_writes_stand_or_fall_with_the_callers_transaction(way, store, url, open_store):
    with psycopg.connect(url, row_factory=dict_row) as connection:
        door = way(open_store(connection))
        assert door.read("k") == []
        assert connection.info.transaction_status == TransactionStatus.IDLE
        door.add("k", "rolled back")
        connection.rollback()
        door.add("k", "committed")
        assert transcript(store, "k") == []
    assert transcript(store, "k") == ["committed"]


def test_a_transaction_that_we_open_has_the_callers_isolation(store, url, open_store):
    with psycopg.connect(url) as connection:
        connection.isolation_level = IsolationLevel.REPEATABLE_READ
        open_store(connection).conversation("k").update(title="t")
        assert connection.execute(SETTINGS).fetchone() == ("repeatable read", "0")


def test_a_lost_connection_is_not_retried_in_a_callers_transaction(way, store, proxy, open_store):
    connection = psycopg.connect(proxy.url)
    door = way(open_store(connection))
    door.add("k", "first")
    proxy.drop_after(b"second")
    with pytest.raises(Unavailable, match=r"was lost|is closed"):
        door.add("k", "second")
    assert (proxy.connections, connection.closed) == (1, True)
    assert transcript(store, "k") == []


def test_a_conflict_is_not_retried_in_a_callers_transaction(store, proxy, open_store):
    store.conversation("k").add(HELLO)
    with psycopg.connect(proxy.url) as connection:
        connection.isolation_level = IsolationLevel.REPEATABLE_READ
        chat = open_store(connection).conversation("k")
        connection.execute("SELECT 1")
        chat.messages()
        store.conversation("k").add(HELLO)
        retry = proxy.drop_before(b"conflicting", skip=1)
        with pytest.raises(DatabaseError) as raised:
            chat.add(Message("user", "conflicting"))
        assert (raised.value.sqlstate, retry.triggered.is_set()) == ("40001", False)
        assert connection.info.transaction_status == TransactionStatus.INTRANS


def test_a_time_out_leaves_the_callers_transaction_usable(store, url, blocked, open_store):
    store.conversation("stuck").add(HELLO)
    with psycopg.connect(url) as connection:
        open_store(connection).conversation("k").add(HELLO)
        with blocked("stuck"), pytest.raises(Unavailable, match="did not answer"):
            open_store(connection, timeout=0.3).conversation("stuck").add(HELLO)
    assert transcript(store, "k") == transcript(store, "stuck") == ["hello"]


@pytest.mark.parametrize("mishap", ["time-out", "refusal"])
def test_a_commit_that_was_sent_behind_a_failing_statement_is_not_carried_out(
    mishap, store, url, open_store
):
    store.conversation("k").add(HELLO)
    with ConnectionPool(url, min_size=1, open=False) as pool, psycopg.connect(url) as other:
        chat = open_store(pool, timeout=0.3, retry_for=0).conversation("k")
        if mishap == "time-out":
            other.execute("LOCK chat_messages IN SHARE MODE")
        else:
            other.execute("ALTER TABLE chat_messages ADD CHECK (message_json !~ 'new')")
            other.commit()
        with pytest.raises((Unavailable, DatabaseError), match=r"did not answer|violates"):
            chat.replace(Message("user", "new"))
        other.rollback()
        assert (chat.messages(), chat.info().message_count) == ([HELLO], 1)
        assert chat.pop() == HELLO
        assert pool.get_stats()["connections_num"] == 1


def test_a_failed_transaction_or_a_pipeline_is_refused_and_left_alone(store, url, open_store):
    with psycopg.connect(url) as connection:
        chat = open_store(connection).conversation("k")
        with connection.pipeline():
            answer = connection.execute("SELECT 1")
            with pytest.raises(InvalidInput, match="pipeline"):
                chat.add(HELLO)
        assert answer.fetchone() == (1,)
        with pytest.raises(psycopg.DataError):
            connection.execute("SELECT 1 / 0")
        with pytest.raises(DatabaseError, match="roll it back"):
            chat.add(HELLO)
        connection.rollback()
        assert chat.add(HELLO) == 1
