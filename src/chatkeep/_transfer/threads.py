"""Importing the threads of LangGraph's own saver.

A thread takes several of the adapter's writes, so they share a transaction on one connection.
"""

from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, Any, Final

import psycopg
from psycopg import sql

from chatkeep._checks import check_id
from chatkeep._db.database import Database
from chatkeep._db.work import Mode
from chatkeep._transfer.ahead import ReadAhead
from chatkeep._transfer.converters import adapter, cause_of
from chatkeep._transfer.draft import Draft
from chatkeep._transfer.load import is_unprovisioned, store_batch
from chatkeep._transfer.peers import Connection, connect, open_source
from chatkeep._transfer.reports import Progress, Report
from chatkeep.errors import DatabaseError, InvalidInput, Unavailable
from chatkeep.plans import Plan, run

if TYPE_CHECKING:
    from chatkeep.store import Store

_THREADS_PER_COMMIT: Final = 50
_THREADS: Final = """
    SELECT thread_id, array_agg(DISTINCT checkpoint_ns) FROM checkpoints
    GROUP BY thread_id ORDER BY thread_id
"""
# The saver orders writes by these, and does not give them out.
_TASK_PATHS: Final = """
    SELECT task_id, task_path FROM checkpoint_writes
    WHERE thread_id = %s AND checkpoint_ns = %s AND checkpoint_id = %s
"""
_BACKDATE: Final = """
    UPDATE {conversations} SET updated_at = created_at,
        active_hour = date_bin('1 hour', created_at, TIMESTAMPTZ 'epoch')
    WHERE message_key = %s RETURNING message_count
"""


def load_threads(
    db: Database,
    source_address: dict[str, Any],
    target_address: dict[str, Any],
    table: str | None,
    owner: str | None,
    dry_run: bool,
    progress: Progress | None,
) -> Plan[Report]:
    from chatkeep.store import Store

    if table is not None and table.rpartition(".")[2] != "checkpoints":
        raise InvalidInput("LangGraph's tables have fixed names; pass SCHEMA.checkpoints, or none")
    nothing_stored = dry_run and (yield from is_unprovisioned(db))

    def batches() -> Generator[Report, None, None]:
        reader = adapter("langchain", "langgraph").thread_reader()
        with (
            connect(target_address, db.timeout, "the database") as target,
            open_source(source_address, db.timeout, (table or "checkpoints",)) as (source, home, _),
            closing(source.cursor("threads")) as threads,
        ):
            source.execute(sql.SQL("SET LOCAL search_path = {}").format(sql.Identifier(home)))
            threads.execute(_THREADS)
            if not dry_run:
                run(db.run(lambda: store_batch(db, [], dry_run=True), Mode.READ))  # first use
            read = reader(source, lambda *at: dict(source.execute(_TASK_PATHS, at).fetchall()))
            names: dict[str, Any] = {"table_name": db.tables.base, "schema": db.tables.schema}
            with Store(target, timeout=db.timeout, auto_migrate=False, **names) as store:
                while batch := threads.fetchmany(_THREADS_PER_COMMIT):
                    report = Report()
                    with target.transaction():
                        for key, namespaces in batch:
                            report.include(copy(store, target, read, key, namespaces))
                    yield report

    def copy(store: "Store", target: Connection, read: Any, key: str, namespaces: Any) -> Report:
        place = f"thread {key!r:.100}"
        try:
            thread = read(check_id(key, "the thread's id"), namespaces)
            if nothing_stored:
                return Report(1, thread.message_count)
            # The time of the latest checkpoint is what tells a rerun that this thread is here.
            draft = Draft(key, place, owner)
            draft.created_at = draft.updated_at = thread.saved_at
            with target.transaction():
                report = run(store._db.run(lambda: store_batch(db, [draft], dry_run), Mode.READ))
                if report.conversations and dry_run:
                    report.messages = thread.message_count
                elif report.conversations:
                    thread.write(store)
                    [(report.messages,)] = target.execute(db.tables.render(_BACKDATE), [key])
        except (psycopg.Error, Unavailable, DatabaseError):
            raise
        except Exception as error:  # a serializer may raise anything at bad data
            report = Report()
            report.add_problem(place, f"not imported ({cause_of(error)})")
        return report

    total = Report()
    with ReadAhead(batches()) as reports:
        while part := (yield from reports.next()):
            total.include(part)
            if progress:
                progress(total)
    return total
