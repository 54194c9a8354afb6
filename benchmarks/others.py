"""Every other public call, on a short conversation and on long ones."""

import io
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from time import perf_counter

from benchmarks.chains import fill
from benchmarks.rig import MODES, OTHER_CONVERSATIONS, median_time
from benchmarks.timing import Figure, done, ms, own_data_frozen, twin
from chatkeep import Approval, Message, Store, Summarize, ToolCall, Trim
from chatkeep_langchain import to_core

SIZES = {20: 40, 2000: 8, 20_000: 3}


@dataclass
class Call:
    name: str
    times: list

    HEADER = "call", *(f"at {size:,} messages, ms (sync / async)" for size in SIZES)

    def cells(self):
        return self.name, *(" / ".join(map(ms, by_mode)) for by_mode in self.times)


async def exercise(store, chat, messages, mode):
    """Seconds for each call on one new conversation, in an order that leaves it long."""
    seconds = {}

    async def timed(label, target, name, *args, **kwargs):
        call = partial(twin(target, name, mode), *args, **kwargs)
        started = perf_counter()
        result = await done(call())
        seconds[label or f"`{name}`"] = perf_counter() - started
        return result

    on_chat = partial(timed, None, chat)
    approval = Approval("a", [ToolCall("refund", {"order": 1}, "c")])
    chat.add(messages)
    await timed("`add` of a new system message", chat, "add", Message("system", "Be brief."))
    for name in ("info", "is_full", "window", "system_message", "pop"):
        await on_chat(name)
    await on_chat("remove_oldest", 2)
    await on_chat("update", title="Refund")
    await on_chat("put_checkpoint", {"step": 1})
    await on_chat("get_checkpoint")
    await on_chat("take_checkpoint")
    await on_chat("request_approval", approval)
    await timed(None, store, "pending_approvals", chat.user_id)
    await on_chat("claim_approval", approval)
    await timed(
        "a page of 20 of the transcript", chat, "messages", include_compacted=True, limit=20
    )
    visible = await on_chat("messages")
    await on_chat("replace", [*visible[2:], Message("user", "And now?")])
    await timed(None, store, "export", io.BytesIO(), conversation_id=chat.id)
    await on_chat("copy", f"copy of {chat.id}")
    await timed("first `compact`, `Trim`", chat, "compact", Trim())
    await timed("next `compact`, `Summarize`", chat, "compact", Summarize(lambda old: "So far."))
    await on_chat("delete")
    await timed(None, store, "delete_user", chat.user_id)
    return seconds


async def each_call(rig, store, size, count, mode):
    messages = list(map(to_core, rig.samples.langchain(size)))
    runs = []
    with own_data_frozen():
        for _ in range(count):
            chat = store.conversation(rig.samples.id(), rig.samples.id())
            runs.append(await exercise(store, chat, messages, mode))
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


async def purge(store):
    """The other conversations, which are all that is left."""
    started = perf_counter()
    erased = await store.apurge(idle_for=timedelta(0))
    work = f"`purge` of {erased.conversations:,} conversations, {erased.messages:,} messages"
    return Figure(work, f"{ms(perf_counter() - started)} ms")


async def table_scans(rig):
    """Whether any of those calls reads a whole table that grows with the store."""
    statement = """SELECT sum(seq_scan) FROM pg_stat_user_tables
        WHERE relname IN ('chat_messages', 'chat_messages_conversations')"""
    with Store(rig.url) as store:
        store.migrate()
    time.sleep(1.5)  # a backend reports its counts as it exits
    before = rig.query(statement)[0][0]
    with Store(rig.url) as store:
        await each_call(rig, store, 20, 12, "sync")
    time.sleep(1.5)
    scans = rig.query(statement)[0][0] - before
    return Figure("table scans by the other calls, at a million", str(scans), "none", not scans)


async def others(rig):
    fill(rig, OTHER_CONVERSATIONS, 20)
    with Store(rig.url) as store:
        store.migrate()
        by_size = [
            [await each_call(rig, store, size, count, mode) for mode in MODES]
            for size, count in SIZES.items()
        ]
        yield await purge(store)
    for name in by_size[0][0]:
        yield Call(name, [[medians[name] for medians in by_mode] for by_mode in by_size])
    for work, args in {
        "Python's start and `import psycopg`": ["-c", "import psycopg"],
        "Python's start and `import chatkeep`": ["-c", "import chatkeep"],
        "`chatkeep list`": ["-m", "chatkeep", "list", "--url", rig.url],
    }.items():
        run = partial(subprocess.run, [sys.executable, *args], check=True, capture_output=True)
        yield Figure(work, f"{ms(median_time(run, repeat=9))} ms")
