"""One operation on one connection, through libpq's non-blocking calls.

The generators here yield whenever the socket is not ready, so the same code, and the same
connection, serves a thread and any event loop.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic
from typing import Any, Final, Generic, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import psycopg
from psycopg.abc import PQGen
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Ready, Wait

from chatkeep._db.rows import Rows, dump
from chatkeep._db.tables import Tables
from chatkeep.errors import DatabaseError, InvalidInput, Unavailable

T = TypeVar("T")
AnyConnection: TypeAlias = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]

# An operation yields a statement's SQL followed by its parameters, and is sent the result.
# The first parameter of a write's first statement is the conversation that it locks.
Op: TypeAlias = Generator[tuple[Any, ...], Rows, T]

_NOT_PREPARED, _ALREADY_PREPARED = "26000", "42P05"
_MISSES_BEFORE_UNPREPARED: Final = 20
_PLANNED_ANEW_BYTES: Final = 4096
_SAVEPOINT: Final = "SAVEPOINT chatkeep"
_BACKEND: Final = "; SELECT pg_backend_pid()"
_ABANDONED: Final = "the call was cancelled"
_IDLE: Final = int(TransactionStatus.IDLE)
_FATAL: Final = int(ExecStatus.FATAL_ERROR)


class Script(str):
    """SQL that is sent as it is: no parameters, and any number of statements."""


class Mode(Enum):
    READ = auto()
    WRITE = auto()  # a single statement, which is atomic by itself
    TRANSACTION = auto()
    SETUP = auto()  # a transaction that may take long, and commits even on a caller's connection


@dataclass(slots=True)
class Work(Generic[T]):
    """One try at an operation, which has yielded its first `request`."""

    op: Op[T]
    request: tuple[Any, ...]
    mode: Mode
    tables: Tables
    timeout: float
    # The conversation whose lock it may have to wait for.
    key: object
    asked_at: float
    # Whether only chatkeep uses the connection, so that nobody else drops its statements.
    exclusive: bool = False
    # Set from another thread, once nobody waits for the result.
    abandoned: bool = False
    # How far it has got, for whoever cleans up after it.
    begun: bool = False
    undo: str = ""
    may_cancel: bool = True

    def patience(self) -> float:
        """How much longer it may wait for a connection."""
        return max(self.asked_at + self.timeout - monotonic(), 0)


class Refused(Unavailable):
    """A failure that trying again will not mend."""


class ConnectionLost(Unavailable):
    """A connection that had worked has closed."""


class NoAnswer(Unavailable):
    """The server has said nothing for too long."""


@dataclass(slots=True)
class _Prepared:
    names: set[bytes] = field(default_factory=set)
    misses: int = 0
    # Each may have left a statement on the server that `names` lacks.
    unfinished: int = 0


_prepared: Final[WeakKeyDictionary[AnyConnection, _Prepared]] = WeakKeyDictionary()


def ask(request: tuple[Any, ...]) -> Op[Rows]:
    """The operation of one statement."""
    return (yield request)


def converse(connection: AnyConnection, work: Work[T], borrowed: bool = False) -> PQGen[T]:
    """Carry out `work`. On a `borrowed` connection, writes join the caller's transaction."""
    pgconn = connection.pgconn
    prepared = _prepared.get(connection)
    if prepared is None:
        _check_encoding(pgconn)
        prepared = _prepared[connection] = _Prepared()
    begin, commit, rollback = _brackets(connection, work, borrowed)
    timeout = float("inf") if work.mode is Mode.SETUP else work.timeout
    cache: _Prepared | None = prepared
    work.begun = True
    if work.abandoned:
        raise Refused(_ABANDONED)
    # Cancelling a SAVEPOINT or its RELEASE would abort the caller's transaction.
    nested = begin == _SAVEPOINT
    if begin:
        work.undo, work.may_cancel = rollback, not nested
        # A statement that is missing, or prepared twice, aborts a transaction. Behind a pooler
        # either can happen, and there the backend is not the one that the connection names.
        is_known = work.exclusive and work.mode is Mode.TRANSACTION and not prepared.unfinished
        began = yield from send_script(pgconn, begin + _BACKEND * is_known, work, timeout)
        work.may_cancel = True
        if not is_known or began.get_value(0, 0) != b"%d" % pgconn.backend_pid:
            cache = None
    op, request = work.op, work.request
    try:
        while True:
            request = op.send(Rows((yield from _execute(pgconn, cache, work, request, timeout))))
    except StopIteration as stop:
        outcome: T = stop.value
    if nested:
        work.undo, work.may_cancel = "", False
    if commit:
        yield from send_script(pgconn, commit, work, timeout)
    return outcome


def is_in_transaction(pgconn: PGconn) -> bool:
    return pgconn.transaction_status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)


def _check_encoding(pgconn: PGconn) -> None:
    for setting in ("server_encoding", "client_encoding"):
        encoding = pgconn.parameter_status(setting.encode()) or b"UTF8"
        if encoding not in (b"UTF8", b"SQL_ASCII"):
            raise InvalidInput(f"{setting} is {encoding.decode()}; chatkeep needs UTF8")


def _brackets(connection: AnyConnection, work: Work[Any], borrowed: bool) -> tuple[str, str, str]:
    """The SQL that opens, closes and undoes a piece of work."""
    if borrowed:
        if connection.pgconn.pipeline_status:
            raise InvalidInput("the connection is in pipeline mode; call chatkeep outside it")
        if connection.pgconn.transaction_status == TransactionStatus.INERROR:
            raise DatabaseError("the caller's transaction has failed; roll it back", "25P02")
        if connection.pgconn.transaction_status != _IDLE:
            release = f"RELEASE {_SAVEPOINT}"
            return _SAVEPOINT, release, f"ROLLBACK TO {_SAVEPOINT}; {release}"
        if not connection.autocommit and work.mode in (Mode.WRITE, Mode.TRANSACTION):
            return _callers_begin(connection), "", "ROLLBACK"
    if work.mode is Mode.READ or work.mode is Mode.WRITE:
        return "", "", ""
    # The server ends the transaction of a client that has vanished, and so frees its locks.
    patience = min(int(max(work.timeout, 5) * 1000), 2**31 - 1)
    begin = (
        "BEGIN ISOLATION LEVEL READ COMMITTED; "
        f"SET LOCAL idle_in_transaction_session_timeout = {patience}"
    )
    return begin, "COMMIT", "ROLLBACK"


def _callers_begin(connection: AnyConnection) -> str:
    """The BEGIN that psycopg would send for the caller's own first statement."""
    words = ["BEGIN"]
    if connection.isolation_level is not None:
        words.append(f"ISOLATION LEVEL {connection.isolation_level.name.replace('_', ' ')}")
    if connection.read_only is not None:
        words.append("READ ONLY" if connection.read_only else "READ WRITE")
    if connection.deferrable is not None:
        words.append("DEFERRABLE" if connection.deferrable else "NOT DEFERRABLE")
    return " ".join(words)


def send_script(pgconn: PGconn, sql: str, work: Work[Any], timeout: float) -> PQGen[PGresult]:
    pgconn.send_query(sql.encode())
    return _checked(pgconn, (yield from drain(pgconn, work, timeout)))


def _execute(
    pgconn: PGconn,
    prepared: _Prepared | None,
    work: Work[Any],
    request: tuple[Any, ...],
    timeout: float,
) -> PQGen[PGresult]:
    if isinstance(request[0], Script):
        return (yield from send_script(pgconn, work.tables.render(request[0]), work, timeout))
    sql, name = work.tables.statement(request[0])
    values = list(map(dump, request[1:]))
    binary = [1] * len(values)
    # A plan that was made for any parameters can take quadratic time on long lists.
    if work.undo and sum(map(len, filter(None, values))) > _PLANNED_ANEW_BYTES:
        prepared = None
    if prepared is not None and prepared.misses < _MISSES_BEFORE_UNPREPARED:
        if name not in prepared.names:
            prepared.unfinished += 1
            pgconn.send_prepare(name, sql)
            try:
                _checked(pgconn, (yield from drain(pgconn, work, timeout)))
            except DatabaseError as error:
                if error.sqlstate != _ALREADY_PREPARED:
                    raise
            prepared.names.add(name)
            prepared.unfinished -= 1
        pgconn.send_query_prepared(name, values, binary, 1)
        try:
            result = _checked(pgconn, (yield from drain(pgconn, work, timeout)))
        except DatabaseError as error:
            if error.sqlstate != _NOT_PREPARED:
                raise
            prepared.names.discard(name)
            prepared.misses += 1
        else:
            prepared.misses = 0
            return result
    pgconn.send_query_params(sql, values, None, binary, 1)
    return _checked(pgconn, (yield from drain(pgconn, work, timeout)))


def drain(pgconn: PGconn, work: Work[Any], timeout: float) -> PQGen[PGresult | None]:
    """Finish sending. Once the server is ready for more, return its error or its last result."""
    while pgconn.flush():
        if (yield from _ready(Wait.RW, work, timeout)) & Ready.R:
            pgconn.consume_input()
    last = None
    while True:
        while pgconn.is_busy():
            yield from _ready(Wait.R, work, timeout)
            pgconn.consume_input()
        if (result := pgconn.get_result()) is None:
            return last
        if last is None or last.status != _FATAL:
            last = result


def _checked(pgconn: PGconn, result: PGresult | None) -> PGresult:
    if result is None:
        raise psycopg.OperationalError("no result")
    if result.status == _FATAL:
        code = result.error_field(DiagnosticField.SQLSTATE)
        # Not the detail, which may quote a row.
        text = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        cause = text.decode(errors="replace").strip()
        if code is None or pgconn.transaction_status == TransactionStatus.UNKNOWN:
            raise psycopg.OperationalError(cause)
        raise DatabaseError(f"PostgreSQL refused a statement: {cause}", code.decode())
    return result


def _ready(state: Wait, work: Work[Any], timeout: float) -> PQGen[int]:
    since = monotonic()
    while not (ready := (yield state)):
        if work.abandoned:
            raise Refused(_ABANDONED)
        if monotonic() - since > timeout:
            raise NoAnswer(
                f"PostgreSQL did not answer for {timeout:g} s; "
                "check the server and its locks, or raise timeout="
            )
    return ready
