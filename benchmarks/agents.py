"""Whole `create_agent` turns: `ChatkeepSaver` against LangGraph's own savers."""

import statistics
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph.message import _messages_delta_reducer

from benchmarks.rig import BARE_READ, BARE_TABLE, BARE_WRITE, MODES
from benchmarks.timing import Figure, Race, done, in_turn
from chatkeep import Store
from chatkeep_langchain import ChatkeepSaver

OUR_TABLES = [
    f"chat_messages{suffix}"
    for suffix in ("", "_conversations", "_states", "_state_writes", "_state_values")
]
PEER_TABLES = ["checkpoints", "checkpoint_blobs", "checkpoint_writes"]


class Model(BaseChatModel):
    """Answers 200 characters with 900."""

    prose: str

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        start = hash(messages[-1].content) % (len(self.prose) - 900)
        reply = AIMessage(self.prose[start : start + 900], id=f"reply-to-{messages[-1].id[9:]}")
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, stop=None, run_manager=None, **kwargs):
        return self._generate(messages)


class DeltaState(AgentState):
    messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]


class Bare(BaseCheckpointSaver):
    """The floor: a round trip for a read and a commit for a checkpoint, whose objects it keeps."""

    def __init__(self, connection):
        super().__init__()
        self.connection = connection
        self.latest = {}

    def _get(self, config):
        found = self.latest.get(config["configurable"]["thread_id"])
        return found and found._replace(checkpoint=copy_checkpoint(found.checkpoint))

    def _put(self, config, checkpoint, metadata):
        key = config["configurable"]["thread_id"]
        where = {"thread_id": key, "checkpoint_ns": "", "checkpoint_id": checkpoint["id"]}
        self.latest[key] = CheckpointTuple({"configurable": where}, checkpoint, metadata, None, [])
        return self.latest[key].config

    def get_tuple(self, config):
        self.connection.execute(BARE_READ)
        return self._get(config)

    def put(self, config, checkpoint, metadata, new_versions):
        self.connection.execute(BARE_WRITE)
        return self._put(config, checkpoint, metadata)

    def put_writes(self, config, writes, task_id, task_path=""):
        pass

    async def aget_tuple(self, config):
        await self.connection.execute(BARE_READ)
        return self._get(config)

    async def aput(self, config, checkpoint, metadata, new_versions):
        await self.connection.execute(BARE_WRITE)
        return self._put(config, checkpoint, metadata)

    async def aput_writes(self, config, writes, task_id, task_path=""):
        pass


@asynccontextmanager
async def stock_saver(url, mode):
    if mode == "sync":
        with PostgresSaver.from_conn_string(url) as saver:
            yield saver
    else:
        async with AsyncPostgresSaver.from_conn_string(url) as saver:
            yield saver


async def turn(mode, agent, key, question):
    invoke = agent.invoke if mode == "sync" else agent.ainvoke
    state = await done(invoke({"messages": [question]}, {"configurable": {"thread_id": key}}))
    return state["messages"]


async def our_turn(mode, agent, key, question):
    # A new saver, so that the turn gains nothing from the one before.
    agent.checkpointer = ChatkeepSaver(agent.checkpointer.store)
    return await turn(mode, agent, key, question)


def row_bytes(rig, tables, column, key):
    statement = "SELECT coalesce(sum(pg_column_size(t.*)), 0) FROM {} t WHERE {} = %s"
    return sum(rig.query(statement.format(table, column), key)[0][0] for table in tables) / 1e6


async def agents(rig):
    model = Model(prose=" ".join(rig.samples.text(2000) for _ in range(50)))

    def question():
        return HumanMessage(rig.samples.text(200), id=rig.samples.id())

    rig.query(BARE_TABLE)
    for mode in MODES:
        async with (
            Store(rig.url) as store,
            stock_saver(rig.url, mode) as saver,
            stock_saver(rig.url, mode) as spare,
        ):
            await done(saver.setup())
            sides = {
                "ours": partial(
                    our_turn, mode, create_agent(model, checkpointer=ChatkeepSaver(store))
                ),
                "stock": partial(turn, mode, create_agent(model, checkpointer=saver)),
                "delta": partial(
                    turn, mode, create_agent(model, checkpointer=saver, state_schema=DeltaState)
                ),
                "floor": partial(turn, mode, create_agent(model, checkpointer=Bare(spare.conn))),
            }

            def play(keys, sides=sides):
                asked = [(key, question()) for key in keys]
                return in_turn(
                    *(
                        [partial(side, f"{name} {key}", q) for key, q in asked]
                        for name, side in sides.items()
                    )
                )

            keys = [f"{mode} short {number}" for number in range(100)]
            await play(keys * 9)
            rig.settle()
            ours, stock, _, floor = await play(keys)
            yield Race(
                f"agent turn 10, {mode}",
                "`PostgresSaver`",
                ours,
                stock,
                2,
                statistics.median(floor),
            )

            keys = [f"{mode} long {number}" for number in range(3)]
            await play(keys * 189)
            rig.settle()
            ours, stock, delta, floor = await play(keys * 20)
            work, floor = f"agent turn 200, {mode}", statistics.median(floor)
            yield Race(work, "`PostgresSaver`", ours, stock, 3, floor)
            yield Race(work, "the same, `DeltaChannel`", ours, delta, 2, floor)

            if mode == "sync":
                await play(["size"] * 200)
                size = row_bytes(rig, OUR_TABLES, "message_key", "ours size")
                stock, delta = (
                    row_bytes(rig, PEER_TABLES, "thread_id", f"{name} size")
                    for name in ("stock", "delta")
                )
                measured = (
                    f"{size:.2f} MB (`PostgresSaver` {stock:.1f}, `DeltaChannel` {delta:.2f})"
                )
                yield Figure("row bytes after 200 agent turns", measured, "at most 1 MB", size <= 1)
                for _ in range(1800):
                    await sides["ours"]("ours size", question())
                later = row_bytes(rig, OUR_TABLES, "message_key", "ours size")
                measured = f"{later:.2f} MB: {later / size:.1f}x"
                yield Figure("after 2,000", measured, "linear", later <= 10.5 * size)
