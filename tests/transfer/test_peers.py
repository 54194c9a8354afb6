"""Each source table here is written by the package that it belongs to."""

import sys
from uuid import uuid4

import psycopg
import pytest
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.messages import ChatMessage as CustomMessage
from langchain_postgres import PostgresChatMessageHistory
from llama_index.core.llms import ChatMessage, ImageBlock, TextBlock
from llama_index.core.storage.chat_store.sql import SQLAlchemyChatStore
from llama_index.storage.chat_store.postgres import PostgresChatStore
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL
from sqlalchemy.ext.asyncio import create_async_engine

from chatkeep import InvalidInput, Message, Store, Unavailable
from chatkeep_langchain import messages as langchain
from chatkeep_llamaindex import messages as llamaindex

LANGCHAIN = [
    SystemMessage("Be brief"),
    HumanMessage("Hi", name="ann", id="m1"),
    HumanMessage([{"type": "text", "text": "Look"}], additional_kwargs={"mood": "calm"}),
    AIMessage("", tool_calls=[{"name": "f", "args": {"a": 1}, "id": "c1"}]),
    ToolMessage("42", tool_call_id="c1", artifact={"rows": [1]}, status="error"),
    AIMessage("42", usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}),
    AIMessage("Text", additional_kwargs={"refusal": None}, response_metadata={"model": "m"}),
    SystemMessage("A later note"),
    CustomMessage("Hm", role="critic"),
]
LLAMAINDEX = [
    ChatMessage(role="system", content="Be brief"),
    ChatMessage(role="user", blocks=[TextBlock(text="Look"), ImageBlock(image=b"\x89PNG\r\n")]),
    ChatMessage(role="assistant", content="退款"),
    ChatMessage(role="tool", content="42", additional_kwargs={"tool_call_id": "c1"}),
    ChatMessage(role="user", content="Thanks", additional_kwargs={"usage": {"cost": 0.5}}),
]


def sqlalchemy_url(url, driver):
    at = conninfo_to_dict(url)
    parts = at["user"], at.get("password"), at["host"], int(at["port"]), at["dbname"]
    return URL.create(f"postgresql+{driver}", *parts).render_as_string(hide_password=False)


@pytest.fixture
def schema(sql):
    return sql("SELECT current_schema()")[0][0]


@pytest.fixture
def sessions(url):
    """Two sessions in langchain-postgres's table, whose rows alternate."""
    keys = sorted(str(uuid4()) for _ in range(2))
    with psycopg.connect(url) as connection:
        PostgresChatMessageHistory.create_tables(connection, "Old")
        for message in LANGCHAIN:
            for key in keys:
                PostgresChatMessageHistory("Old", key, sync_connection=connection).add_message(
                    message
                )
    return keys


def test_langchain_postgres(store, sessions, sql):
    before = sql('SELECT * FROM "Old" ORDER BY id')
    report = store.import_from("langchain-postgres", source_table="Old", user_id="ann")
    assert (report.conversations, report.messages, report.problems) == (2, 18, [])
    for key in sessions:
        chat = store.conversation(key, "ann")
        assert list(map(langchain.from_core, chat.messages())) == LANGCHAIN
        assert chat.messages() == list(map(langchain.to_core, LANGCHAIN))
        times = [at for _, session, _, at in before if str(session) == key]
        assert [message.created_at for message in chat.messages()] == times
        assert (chat.info().created_at, chat.info().updated_at) == (times[0], times[-1])
        chat.add(Message("user", "More"))
    again = store.import_from("langchain-postgres", source_table="Old", user_id="ann")
    assert (again.conversations, again.already_there, again.problems) == (0, 2, [])
    assert sql('SELECT * FROM "Old" ORDER BY id') == before


def test_a_bad_row_is_named_and_its_conversation_waits(store, sessions, sql):
    sql("""UPDATE "Old" SET message = '{"type": "?", "data": {}}' WHERE id = 3""")
    [problem] = store.import_from("langchain-postgres", source_table="Old").problems
    assert problem.place == f"conversation '{sessions[0]}', row 3"
    assert store.conversation_ids() == sessions[1:]
    sql('DELETE FROM "Old" WHERE id = 3')
    assert store.import_from("langchain-postgres", source_table="Old").messages == 8


def test_behind_pgbouncer(store, sessions, bouncer_url):
    with Store(bouncer_url) as pooled:
        assert pooled.import_from("langchain-postgres", source_table="Old").messages == 18


@pytest.mark.parametrize("use_jsonb", [False, True])
def test_llamaindex_chat_store(store, url, schema, use_jsonb):
    theirs = PostgresChatStore.from_params(
        connection_string=sqlalchemy_url(url, "psycopg"),
        async_connection_string=sqlalchemy_url(url, "asyncpg"),
        schema_name=schema,
        use_jsonb=use_jsonb,
    )
    theirs.set_messages("one", LLAMAINDEX[:-1])
    theirs.add_message("one", LLAMAINDEX[-1])
    theirs.set_messages("none", [])
    report = store.import_from("llamaindex-chatstore", source_url=url)
    assert (report.conversations, report.problems) == (2, [])
    stored = store.conversation("one").messages()
    assert list(map(llamaindex.from_core, stored)) == theirs.get_messages("one")
    assert stored == list(map(llamaindex.to_core, theirs.get_messages("one")))
    assert store.import_from("llamaindex-chatstore").already_there == 2
    theirs._session.kw["bind"].dispose()


async def test_llamaindex_memory_keeps_archived_messages_compacted(store, url, schema):
    engine = create_async_engine(sqlalchemy_url(url, "asyncpg"))
    theirs = SQLAlchemyChatStore("llama_index_memory", async_engine=engine, db_schema=schema)
    await theirs.add_messages("one", LLAMAINDEX)
    await theirs.archive_oldest_messages("one", 2)
    active = await theirs.get_messages("one")
    everything = await theirs.get_messages("one", status=None)
    await engine.dispose()
    table = f"{schema}.llama_index_memory"
    assert (await store.aimport_from("llamaindex-memory", source_table=table)).messages == 5
    chat = store.conversation("one")
    assert list(map(llamaindex.from_core, chat.messages())) == active
    transcript = chat.messages(include_compacted=True)
    assert list(map(llamaindex.from_core, transcript)) == everything
    assert [message.compacted for message in transcript] == [True, True, False, False, False]
    assert chat.system_message() is None


def test_mistakes_are_named(store, sessions, url, monkeypatch):
    with pytest.raises(InvalidInput, match="must be one of"):
        store.import_from("redis")
    with pytest.raises(InvalidInput, match="source_table="):
        store.import_from("langchain-postgres", source_table='Old"; DROP TABLE "Old')
    with pytest.raises(InvalidInput, match="another kind"):
        store.import_from("llamaindex-memory", source_table="Old")
    with psycopg.connect(url) as connection, pytest.raises(InvalidInput, match="source_url="):
        Store(connection).import_from("langchain-postgres", source_table="Old")
    absent = psycopg.conninfo.make_conninfo(url, dbname="absent")
    with pytest.raises(Unavailable, match="source database"):
        store.import_from("langchain-postgres", source_url=absent)
    monkeypatch.setitem(sys.modules, "chatkeep_langchain.sources", None)
    with pytest.raises(ImportError, match=r"chatkeep\[langchain\]"):
        store.import_from("langchain-postgres", source_table="Old")
