"""The pool of a store built from a URL, for threads and any number of event loops at once."""

import asyncio
import os
import re
import sys
import threading
from time import monotonic
from typing import Any, Final, Self, TypeVar

import psycopg
from psycopg.waiting import wait_async
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from chatkeep._db.conninfo import describe
from chatkeep._db.sources import TICK, PoolSource, Refused, exhausted, is_active
from chatkeep._db.wire import Mode, Work, converse, one_line
from chatkeep.errors import Unavailable

T = TypeVar("T")

# libpq gives a failed connection no error code.
_PERMANENT: Final = re.compile(
    r"password|authentication|(role|database) \".*\" does not exist|no such (database|user)|"
    r"pg_hba|permission denied|not permitted|invalid .*(value|option)|certificate|support SSL"
)
_AN_INSTANT: Final = 1e-4

# A forked child keeps its parent's pools alive and untouched: closing one would end the
# parent's sessions.
_inherited: Final[list[object]] = []


class OwnPool(PoolSource):
    def __init__(self, keywords: dict[str, Any], size: int, timeout: float) -> None:
        super().__init__(describe(keywords), size, self._open)
        keywords = {
            "connect_timeout": max(2, round(min(timeout, 3600))),
            "fallback_application_name": "chatkeep",
            "keepalives_idle": 60,
            **keywords,
            "client_encoding": "UTF8",
        }
        failures: list[tuple[float, str]] = []

        class Connection(psycopg.Connection[Any]):
            """The pool connects in the background and only logs why it could not."""

            @classmethod
            def connect(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    return super().connect(autocommit=True, **keywords)
                except psycopg.Error as error:
                    failures[:] = [(monotonic(), one_line(error))]
                    raise

        self._connection_class = Connection
        self._failures = failures
        self._closed = False
        self._pid = os.getpid()
        self._reset()

    def _reset(self) -> None:
        self._pool: ConnectionPool[Any] | None = None
        self._opening = threading.Lock()
        self._local = threading.local()
        self._threads = None

    def after_fork(self) -> None:
        _inherited.append((self._pool, self._threads))
        self._reset()

    def _open(self) -> ConnectionPool[Any]:
        if self._pool is None:
            with self._opening:
                if self._closed:
                    raise Refused("the store is closed")
                # No reconnection schedule of the pool's own: the call that waits decides.
                self._pool = self._pool or ConnectionPool(
                    connection_class=self._connection_class,
                    min_size=0,
                    max_size=self.size,
                    reconnect_timeout=0,
                    num_workers=2,
                    open=True,
                )
        return self._pool

    def close(self) -> None:
        self.check_process()
        with self._opening:
            self._closed = True
            pool, self._pool = self._pool, None
        super().close()
        if pool is not None:
            pool.close()

    def lend(self, pool: ConnectionPool[Any], deadline: float) -> psycopg.Connection[Any]:
        asked_at = monotonic()
        while True:
            try:
                return super().lend(pool, min(deadline, monotonic() + TICK))
            except PoolTimeout:
                for failed_at, cause in self._failures[:]:
                    if failed_at >= asked_at:
                        kind = Refused if _PERMANENT.search(cause) else Unavailable
                        raise kind(f"{cause}; check the server and the address") from None
                if monotonic() >= deadline:
                    raise

    async def arun(self, work: Work[T]) -> T:
        # A sync call can block the loop at any moment, so a suspended task must never hold a row
        # lock or the last connection. Transactions go to a thread, as does everything on
        # Windows, whose default loop cannot watch a socket.
        single = work.mode is Mode.READ or work.mode is Mode.WRITE
        if not single or self.size == 1 or sys.platform == "win32":
            return await super().arun(work)
        self.check_process()
        gate = self._gate()
        if gate.locked():
            try:
                async with asyncio.timeout(work.timeout):
                    await gate.acquire()
            except TimeoutError:
                raise exhausted(work.timeout) from None
        else:
            await gate.acquire()
        try:
            pool = self._open()
            try:
                connection = pool.getconn(_AN_INSTANT)
            except (PoolTimeout, PoolClosed):
                connection = None
            if connection is None:
                return await super().arun(work)
            try:
                return await wait_async(converse(connection, work), connection.pgconn.socket, TICK)
            finally:
                if is_active(connection):
                    threading.Thread(target=self.give_back, args=(pool, connection)).start()
                else:
                    pool.putconn(connection)
        finally:
            gate.release()

    def _gate(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if getattr(self._local, "loop", None) is not loop:
            self._local.loop, self._local.gate = loop, asyncio.Semaphore(self.size - 1)
        gate: asyncio.Semaphore = self._local.gate
        return gate
