"""What there is to import. Each function fills a source, and returns the command's arguments."""

import json

import psycopg
from langchain.agents import create_agent
from langchain_core.messages import convert_to_openai_messages
from langchain_postgres import PostgresChatMessageHistory
from langgraph.checkpoint.postgres import PostgresSaver

from benchmarks.agents import Model
from benchmarks.llamaindex import all_sides

PER_CONVERSATION = 20
# The peer writes this many conversations, and the rest are copies under other ids.
DISTINCT = 500


def multiply(rig, size, table, key, columns, cast=""):
    copies = size // PER_CONVERSATION // DISTINCT
    rig.query(
        f"""INSERT INTO {table} ({key}, {columns})
        SELECT md5({key}::text || n){cast}, {columns}
        FROM (SELECT t.*, n FROM generate_series(2, {copies}) n, {table} t ORDER BY n, t.ctid) t"""
    )
    rig.settle()


async def langchain_postgres(rig, size, folder):
    with psycopg.connect(rig.url) as connection:
        PostgresChatMessageHistory.create_tables(connection, "peer")
        for _ in range(DISTINCT):
            history = PostgresChatMessageHistory(
                "peer", rig.samples.id(), sync_connection=connection
            )
            history.add_messages(rig.samples.langchain(PER_CONVERSATION))
    multiply(rig, size, "peer", "session_id", "message", "::uuid")
    return "--from", "langchain-postgres", "--source-table", "peer"


async def llamaindex_chatstore(rig, size, folder):
    async with all_sides(rig.url) as (_, chat_store, _):
        for _ in range(DISTINCT):
            chat_store.set_messages(rig.samples.id(), rig.samples.llamaindex(PER_CONVERSATION))
    multiply(rig, size, "peer", "key", "value")
    return "--from", "llamaindex-chatstore", "--source-table", "peer"


async def llamaindex_memory(rig, size, folder):
    async with all_sides(rig.url) as (_, _, sql_store):
        for _ in range(DISTINCT):
            await sql_store.add_messages(rig.samples.id(), rig.samples.llamaindex(PER_CONVERSATION))
    multiply(rig, size, "peer_memory", "key", "timestamp, role, status, data")
    return "--from", "llamaindex-memory", "--source-table", "peer_memory"


async def openai_lines(rig, size, folder):
    lists = [
        convert_to_openai_messages(rig.samples.langchain(PER_CONVERSATION)) for _ in range(DISTINCT)
    ]
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(size // PER_CONVERSATION):
            line = {"id": rig.samples.id(), "messages": lists[number % DISTINCT]}
            print(json.dumps(line), file=file)
    return (file.name,)


async def langgraph(rig, size, folder):
    with PostgresSaver.from_conn_string(rig.url) as saver:
        saver.setup()
        agent = create_agent(Model(prose=rig.samples.text(5000)), checkpointer=saver)
        for _ in range(DISTINCT):
            given = {"messages": rig.samples.langchain(PER_CONVERSATION - 1)}
            agent.invoke(given, {"configurable": {"thread_id": rig.samples.id()}})
    for table, columns in {
        "checkpoints": "checkpoint_id, parent_checkpoint_id, type, checkpoint, metadata",
        "checkpoint_blobs": "channel, version, type, blob",
        "checkpoint_writes": "checkpoint_id, task_id, idx, channel, type, blob, task_path",
    }.items():
        multiply(rig, size, table, "thread_id", f"checkpoint_ns, {columns}")
    return "--from", "langgraph", "--checkpoint-table-name", "pauses"
