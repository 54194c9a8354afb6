import psycopg
import pytest
from psycopg import IsolationLevel
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row, namedtuple_row, scalar_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from chatkeep import ChatkeepError, InvalidInput, NotOwner, Store, Summarize, Trim
from tests.core.kit import joined, system, texts, turns, user

SETTINGS = [
    (True, dict_row, None),
    (False, scalar_row, IsolationLevel.SERIALIZABLE),
    (True, namedtuple_row, IsolationLevel.SERIALIZABLE),
    (False, dict_row, IsolationLevel.REPEATABLE_READ),
]


def exercise(store):
    chat = store.conversation("c", "ann")
    assert chat.add([system("rules"), *turns(2)]) == 5
    assert chat.pop().text == "a1"
    assert texts(chat.window()) == ["rules", "q0", "a0", "q1"]
    assert store.list_conversations("ann").ids == ["c"]


def settings_of(connection):
    status = connection.info.transaction_status
    return connection.autocommit, connection.row_factory, connection.isolation_level, status


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg", "postgresql+asyncpg"])
def test_url_schemes(connect, url, scheme):
    exercise(connect(f"{scheme}://{url.partition('://')[2]}"))


def test_libpq_string(connect, url):
    exercise(connect(make_conninfo(url)))


def test_keywords(connect, url, sql):
    given = conninfo_to_dict(url)
    keywords = {name: given.get(name) for name in ("host", "port", "user", "password", "dbname")}
    exercise(connect(None, schema=sql("SELECT current_schema()")[0][0], **keywords))


@pytest.mark.parametrize("source", [None, "", "  ", "postgresql://", "mysql://x/y", 5, b"dbname=x"])
def test_no_source_is_never_another_database(source, url, monkeypatch):
    monkeypatch.setenv("CHATKEEP_URL", url)
    with pytest.raises(InvalidInput):
        Store(source)


@pytest.mark.parametrize("capacity", [0, -1, 1.5, "20", True, None])
def test_capacity_is_a_positive_integer(url, capacity):
    with pytest.raises(InvalidInput, match="capacity"):
        Store(url, capacity)


def test_repr_holds_no_password(url):
    with Store(url, password="hunter2") as store:
        assert "hunter2" not in f"{store!r} {store.reference} {store.conversation('c')!r}"


async def test_one_store_serves_both_kinds_of_caller(url):
    async with Store(url) as store:
        chat = store.conversation("c")
        assert (chat.add(user("sync")), await chat.aadd(user("async"))) == (1, 2)
    with pytest.raises(ChatkeepError, match="closed"):
        chat.messages()


@pytest.mark.parametrize(("autocommit", "rows", "level"), SETTINGS)
def test_pool_is_handed_back_as_it_was(connect, url, sql, autocommit, rows, level):
    with ConnectionPool(
        url,
        min_size=1,
        kwargs={"autocommit": autocommit, "row_factory": rows},
        configure=lambda connection: connection.set_isolation_level(level),
    ) as pool:
        store = connect(pool)
        exercise(store)
        store.close()
        assert sql("SELECT count(*) FROM chat_messages") == [(4,)]
        with pool.connection() as connection:
            assert settings_of(connection) == (autocommit, rows, level, TransactionStatus.IDLE)


@pytest.mark.parametrize(("autocommit", "rows", "level"), SETTINGS)
def test_connection_is_handed_back_as_it_was(connect, url, sql, autocommit, rows, level):
    with psycopg.connect(url, autocommit=autocommit, row_factory=rows) as connection:
        connection.isolation_level = level
        store = connect(connection)
        exercise(store)
        store.close()
        assert sql("SELECT count(*) FROM chat_messages") == [(4 * autocommit,)]
        connection.commit()
        assert sql("SELECT count(*) FROM chat_messages") == [(4,)]
        assert settings_of(connection) == (autocommit, rows, level, TransactionStatus.IDLE)


@pytest.mark.parametrize(("autocommit", "rows", "level"), SETTINGS)
async def test_async_pool(url, sql, autocommit, rows, level):
    async with AsyncConnectionPool(
        url,
        min_size=1,
        open=False,
        kwargs={"autocommit": autocommit, "row_factory": rows},
        configure=lambda connection: connection.set_isolation_level(level),
    ) as pool:
        async with Store(pool) as store:
            chat = store.conversation("c")
            await chat.aadd(turns(1))
            assert (await chat.apop()).text == "a0"
            with pytest.raises(ChatkeepError, match="async calls only"):
                chat.messages()
        assert sql("SELECT count(*) FROM chat_messages") == [(1,)]
        async with pool.connection() as connection:
            assert settings_of(connection) == (autocommit, rows, level, TransactionStatus.IDLE)


@pytest.mark.parametrize(("autocommit", "rows", "level"), SETTINGS)
async def test_async_connection(url, sql, autocommit, rows, level):
    async with await psycopg.AsyncConnection.connect(
        url, autocommit=autocommit, row_factory=rows
    ) as connection:
        await connection.set_isolation_level(level)
        chat = Store(connection).conversation("c")
        await chat.aadd(turns(1))
        assert (await chat.apop()).text == "a0"
        with pytest.raises(ChatkeepError, match="async calls only"):
            chat.messages()
        await connection.rollback()
        assert sql("SELECT count(*) FROM chat_messages") == [(int(autocommit),)]
        assert settings_of(connection) == (autocommit, rows, level, TransactionStatus.IDLE)


@pytest.mark.parametrize("commit", [True, False])
def test_writes_share_the_fate_of_the_callers_own(connect, url, chat, commit):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TEMP TABLE orders (id int)")
        inside = connect(connection).conversation("c")
        with connection.transaction(force_rollback=not commit):
            connection.execute("INSERT INTO orders VALUES (1)")
            inside.add([system("rules"), user("Hi")])
            inside.put_checkpoint({"step": 1})
            assert (len(inside.messages()), chat.info()) == (2, None)
        assert len(connection.execute("TABLE orders").fetchall()) == commit
    assert (len(chat.messages()), chat.get_checkpoint() is not None) == (2 * commit, commit)


def test_writes_in_one_transaction_are_listed_in_their_order(connect, url):
    with psycopg.connect(url) as connection:
        store = connect(connection)
        for id in "bcab":
            store.conversation(id).add(user("Hi"))
        assert store.list_conversations().ids == ["b", "a", "c"]


def test_a_read_opens_no_transaction_for_the_caller(connect, url):
    with psycopg.connect(url) as connection:
        assert connect(connection).conversation("c").messages() == []
        assert connection.info.transaction_status == TransactionStatus.IDLE


def test_a_refusal_leaves_the_callers_transaction_usable(connect, url, chat):
    with psycopg.connect(url) as connection:
        store = connect(connection)
        for _ in range(2):
            assert store.conversation("c", "ann").add(user("once"), idempotency_key="k") == 1
        with pytest.raises(NotOwner):
            store.conversation("c", "bob").clear()
        store.conversation("c", "ann").add(user("after"))
    assert texts(chat.messages()) == ["once", "after"]


def test_in_the_callers_transaction_only_summarising_waits(connect, url):
    with psycopg.connect(url) as connection:
        store = connect(connection, capacity=2)
        trimmed = store.conversation("t", overflow=Trim())
        trimmed.add(turns(2))
        assert texts(trimmed.messages()) == ["q1", "a1"]
        chat = store.conversation("s", overflow=Summarize(joined))
        chat.add(turns(2))
        assert chat.messages() == turns(2)
        assert texts(chat.fit(turns(2))) == ["q1", "a1"]
        connection.commit()
        assert chat.compact().summary.text == "(q0 a0)"


def test_first_use_in_a_transaction_that_rolls_back(connect, unprovisioned):
    with psycopg.connect(unprovisioned) as connection:
        chat = connect(connection).conversation("c")
        connection.execute("SELECT 1")
        chat.add(user("lost"))
        connection.rollback()
        assert chat.add(user("kept")) == 1
