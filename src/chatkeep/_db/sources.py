"""Where connections come from, and how each kind is borrowed and handed back."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, Final, TypeVar

import psycopg
from psycopg.abc import PQGen
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg.waiting import wait, wait_async
from psycopg_pool import (
    AsyncConnectionPool,
    ConnectionPool,
    PoolClosed,
    PoolTimeout,
    TooManyRequests,
)

from chatkeep._db.conninfo import describe
from chatkeep._db.wire import AnyConnection, Work, converse, is_in_transaction, reply
from chatkeep.errors import ChatkeepError, Unavailable

T = TypeVar("T")

# How often a wait wakes up to look at its time-out.
TICK: Final = 0.1
_GRACE: Final = 1.0


class Refused(Unavailable):
    """A failure that trying again will not mend."""


def exhausted(timeout: float) -> Unavailable:
    return Unavailable(
        f"no connection to PostgreSQL came free in {timeout:g} s; "
        "the pool is exhausted or the server does not answer"
    )


def socket_of(connection: AnyConnection) -> int:
    if connection.closed:
        raise Refused("the connection is closed; give the store a pool, which can reconnect")
    return connection.pgconn.socket


def is_active(connection: AnyConnection) -> bool:
    return connection.pgconn.transaction_status == TransactionStatus.ACTIVE


def _drain(connection: AnyConnection) -> PQGen[None]:
    with suppress(ChatkeepError, psycopg.Error):
        yield from reply(connection.pgconn, _GRACE)


def settle(connection: psycopg.Connection[Any]) -> None:
    """Stop an abandoned statement, which could otherwise commit long after its error."""
    try:
        with suppress(psycopg.Error):
            connection.cancel_safe(timeout=_GRACE)
            wait(_drain(connection), connection.pgconn.socket, TICK)
    finally:
        # Work stopped halfway must never be committed, and a late cancel must hit nothing else.
        connection.pgconn.finish()


async def asettle(connection: psycopg.AsyncConnection[Any]) -> None:
    try:
        with suppress(psycopg.Error):
            await connection.cancel_safe(timeout=_GRACE)
            await wait_async(_drain(connection), connection.pgconn.socket, TICK)
    finally:
        connection.pgconn.finish()


class Source:
    """Runs work on a connection. A sync source serves async callers from its own threads."""

    size = 1
    reconnects = True

    def __init__(self, description: str) -> None:
        self.description = description
        self._pid: int | None = None
        self._threads: ThreadPoolExecutor | None = None

    def run(self, work: Work[T], asked_at: float | None = None) -> T:
        raise Refused(
            "this store is on an async pool or connection, so it serves async calls only; "
            "use the a-prefixed method, or build the store from a URL"
        )

    async def arun(self, work: Work[T]) -> T:
        return await asyncio.wrap_future(self.threads().submit(self.run, work, monotonic()))

    def in_callers_transaction(self) -> bool:
        return False

    def close(self) -> None:
        if self._threads is not None and self._pid == os.getpid():
            self._threads.shutdown(wait=False)

    def threads(self) -> ThreadPoolExecutor:
        self.check_process()
        if self._threads is None:
            self._threads = ThreadPoolExecutor(self.size, "chatkeep")
        return self._threads

    def check_process(self) -> None:
        if self._pid != os.getpid():
            if self._pid is not None:
                self.after_fork()
            self._pid = os.getpid()

    def after_fork(self) -> None:
        raise Refused(
            "the caller's pool or connection was used before this process forked, and its "
            "sockets are the parent's; open it after the fork, or build the store from a URL"
        )


def _describe_pool(pool: ConnectionPool[Any] | AsyncConnectionPool[Any]) -> str:
    conninfo, kwargs = pool.conninfo, pool.kwargs or {}
    if not isinstance(conninfo, str) or not isinstance(kwargs, dict):
        return f"pool={pool.name}"
    with suppress(psycopg.Error):
        return describe({**conninfo_to_dict(conninfo), **kwargs})
    return f"pool={pool.name}"


def _lend_error(error: Exception, timeout: float) -> Unavailable:
    if isinstance(error, PoolClosed):
        return Refused("the pool is not open; open it before using the store")
    return exhausted(timeout)


class PoolSource(Source):
    def __init__(self, description: str, size: int, pool: Callable[[], ConnectionPool[Any]]):
        super().__init__(description)
        self.size = size
        self.pool = pool

    def run(self, work: Work[T], asked_at: float | None = None) -> T:
        self.check_process()
        pool = self.pool()
        try:
            connection = self.lend(pool, (asked_at or monotonic()) + work.timeout)
        except (PoolTimeout, PoolClosed, TooManyRequests) as error:
            raise _lend_error(error, work.timeout) from None
        try:
            return wait(converse(connection, work), connection.pgconn.socket, TICK)
        finally:
            self.give_back(pool, connection)

    def lend(self, pool: ConnectionPool[Any], deadline: float) -> psycopg.Connection[Any]:
        connection: psycopg.Connection[Any] = pool.getconn(deadline - monotonic())
        return connection

    def give_back(self, pool: ConnectionPool[Any], connection: psycopg.Connection[Any]) -> None:
        try:
            if is_active(connection):
                settle(connection)
        finally:
            pool.putconn(connection)


class AsyncPoolSource(Source):
    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        super().__init__(_describe_pool(pool))
        self.size = pool.max_size
        self._pool = pool

    async def arun(self, work: Work[T]) -> T:
        self.check_process()
        try:
            connection = await self._pool.getconn(work.timeout)
        except (PoolTimeout, PoolClosed, TooManyRequests) as error:
            raise _lend_error(error, work.timeout) from None
        try:
            return await wait_async(converse(connection, work), connection.pgconn.socket, TICK)
        finally:
            try:
                if is_active(connection):
                    await asettle(connection)
            finally:
                await self._pool.putconn(connection)


class _BorrowedSource(Source):
    reconnects = False

    def __init__(self, connection: AnyConnection) -> None:
        socket_of(connection)
        super().__init__(describe(connection.info.get_parameters()))
        self._pgconn = connection.pgconn

    def in_callers_transaction(self) -> bool:
        return is_in_transaction(self._pgconn)


class ConnectionSource(_BorrowedSource):
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        super().__init__(connection)
        self._connection = connection

    def run(self, work: Work[T], asked_at: float | None = None) -> T:
        self.check_process()
        connection = self._connection
        if not connection.lock.acquire(timeout=work.timeout):
            raise exhausted(work.timeout)
        try:
            return wait(converse(connection, work, borrowed=True), socket_of(connection), TICK)
        finally:
            try:
                if is_active(connection):
                    settle(connection)
            finally:
                connection.lock.release()


class AsyncConnectionSource(_BorrowedSource):
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        super().__init__(connection)
        self._connection = connection

    async def arun(self, work: Work[T]) -> T:
        # Cancelling the caller must not leave its connection halfway through our work.
        task = asyncio.ensure_future(self._converse(work))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(task)

    async def _converse(self, work: Work[T]) -> T:
        self.check_process()
        connection = self._connection
        async with connection.lock:
            try:
                steps = converse(connection, work, borrowed=True)
                return await wait_async(steps, socket_of(connection), TICK)
            finally:
                if is_active(connection):
                    await asettle(connection)


def borrow(source: object) -> Source | None:
    """A source on the caller's pool or connection, if that is what `source` is."""
    if isinstance(source, ConnectionPool):
        return PoolSource(_describe_pool(source), source.max_size, lambda: source)
    if isinstance(source, AsyncConnectionPool):
        return AsyncPoolSource(source)
    if isinstance(source, psycopg.Connection):
        return ConnectionSource(source)
    if isinstance(source, psycopg.AsyncConnection):
        return AsyncConnectionSource(source)
    return None
