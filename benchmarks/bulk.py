"""Import, export, list and search at a million messages, and at a tenth of that."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import msgspec
import psycopg
from langchain_core.messages import message_to_dict
from langchain_postgres import PostgresChatMessageHistory

from benchmarks.others import table_scans
from benchmarks.rig import MODES
from benchmarks.timing import Figure, growth, in_turn, twin
from chatkeep import Store

SMALL, LARGE = 100_000, 1_000_000
PER_CONVERSATION, CONVERSATIONS_PER_USER = 20, 50
COLUMNS = "message_key, position, message_role, message_json, created_at"
# A process reports its own peak, since a child's rusage starts from that of its parent.
COMMAND = """
import atexit, re, sys
from chatkeep.__main__ import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


def command(rig, *args):
    """Seconds and peak megabytes of one `chatkeep` command."""
    rig.query("CHECKPOINT")
    started = perf_counter()
    output = subprocess.run(
        [sys.executable, "-c", COMMAND, *map(str, args), "--url", rig.url],
        capture_output=True,
        check=True,
    ).stdout
    return perf_counter() - started, int(output.split()[-1]) / 1000


def write_peer_table(rig, size):
    conversations = [
        [
            msgspec.json.encode(message_to_dict(m)).decode()
            for m in rig.samples.langchain(PER_CONVERSATION)
        ]
        for _ in range(1000)
    ]
    with psycopg.connect(rig.url) as connection:
        PostgresChatMessageHistory.create_tables(connection, "peer")
        with connection.cursor().copy("COPY peer (session_id, message) FROM STDIN") as copy:
            for number in range(size // PER_CONVERSATION):
                key = rig.samples.id()
                for row in conversations[number % len(conversations)]:
                    copy.write_row((key, row))
    rig.settle()


def bare_copy(rig, file):
    """Seconds to COPY the message rows from a file into a table of the same shape."""
    with psycopg.connect(rig.url, autocommit=True) as connection, file.open("w+b") as rows:
        select = f"SELECT {COLUMNS} FROM chat_messages ORDER BY message_key, position"
        with connection.cursor().copy(f"COPY ({select}) TO STDOUT") as copy:
            rows.writelines(copy)
        connection.execute("CREATE TABLE bare (LIKE chat_messages INCLUDING ALL)")
        connection.execute("ALTER TABLE bare SET (toast_tuple_target = 8160)")
        connection.execute("CHECKPOINT")
        rows.seek(0)
        started = perf_counter()
        with connection.cursor().copy(f"COPY bare ({COLUMNS}) FROM STDIN") as copy:
            while block := rows.read(1 << 17):
                copy.write(block)
        seconds = perf_counter() - started
        connection.execute("DROP TABLE bare")
    return seconds


def move(rig, size):
    write_peer_table(rig, size)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "export.jsonl"
        source = "--from", "langchain-postgres", "--source-table", "peer"
        runs = {"import from langchain-postgres": command(rig, "import", *source)}
        rig.query(
            """UPDATE chat_messages_conversations c SET user_id = 'user ' || (n - 1) / %s
            FROM (SELECT message_key, row_number() OVER (ORDER BY message_key) AS n
                  FROM chat_messages_conversations) numbered
            WHERE c.message_key = numbered.message_key""",
            CONVERSATIONS_PER_USER,
        )
        rig.query("DROP TABLE peer")
        rig.settle()
        runs["export"] = command(rig, "export", "--all-users", "--output", file)
        runs["import of that file"] = command(rig, "import", file, "--table-name", "again")
        assert rig.query("SELECT count(*) FROM again") == [(size,)]
        rig.query("DROP TABLE again")
        copy_seconds = bare_copy(rig, file)
    rig.settle()
    return runs, copy_seconds


async def bulk(large):
    with large.fresh() as small:
        (before, _), (runs, copy_seconds) = move(small, SMALL), move(large, LARGE)
        for work, (seconds, peak) in runs.items():
            ratio = seconds / copy_seconds
            measured = f"{seconds:.1f} s: {ratio:.2f}x a bare `COPY`"
            bound = () if work == "export" else ("at most 4x", ratio <= 4)
            yield Figure(f"{work}, a million messages", measured, *bound)
            measured = f"{peak:.0f} MB against {before[work][1]:.0f} MB at a tenth"
            yield Figure("its peak memory", measured, "constant", peak <= 1.25 * before[work][1])

        users = [f"user {n}" for n in range(SMALL // PER_CONVERSATION // CONVERSATIONS_PER_USER)]
        calls = {
            "list": ("list_conversations",),
            "search, common word": ("search", "Refund"),
            "search, no hit": ("search", "zeppelin"),
        }
        with Store(small.url) as few, Store(large.url) as many:
            for mode in MODES:
                for work, (name, *args) in calls.items():
                    methods = [twin(s, name, mode) for s in (few, many)]
                    sides = ([partial(method, *args, user) for user in users] for method in methods)
                    times = await in_turn(*sides, check=False)
                    yield growth(f"{work}, a million against a tenth, {mode}", *times, 1.5)
        yield await table_scans(large)
