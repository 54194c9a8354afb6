"""The store: a database, its tables, and the way to each conversation."""

import asyncio
import logging
import os
import weakref
from contextlib import ExitStack
from typing import Any, Final, Self, TypeAlias

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from chatkeep._checks import UNSET, Id, UserId, check_count, check_id, check_user
from chatkeep._db.conninfo import parse_conninfo
from chatkeep._db.database import Database
from chatkeep._db.own_pool import OwnPool
from chatkeep._db.sources import borrow
from chatkeep._db.tables import DEFAULT_TABLE, Tables
from chatkeep._ops import approvals, info, prune, retention
from chatkeep._ops import search as search_ops
from chatkeep._transfer import databases, files
from chatkeep._transfer import doctor as doctor_ops
from chatkeep._transfer import export as export_ops
from chatkeep.conversation import Conversation
from chatkeep.errors import InvalidInput, Unavailable
from chatkeep.overflow import OverflowHandler
from chatkeep.plans import Plan, twins

Source: TypeAlias = (
    str
    | ConnectionPool[Any]
    | AsyncConnectionPool[Any]
    | psycopg.Connection[Any]
    | psycopg.AsyncConnection[Any]
)

_open_stores: Final[weakref.WeakValueDictionary[str, "Store"]] = weakref.WeakValueDictionary()


class Store(databases.Addressed):
    """Chat memory in one PostgreSQL database. Making a store does no I/O.

    `timeout` bounds each wait for a connection or a reply, and `retry_for` is how long a call
    keeps trying through an outage, both in seconds. With `auto_migrate=False`, first use creates
    nothing.
    """

    def __init__(
        self,
        source: Source | None = None,
        capacity: int = 20,
        table_name: str = DEFAULT_TABLE,
        checkpoint_table_name: str | None = None,
        schema: str | None = None,
        *,
        host: str | None = None,
        port: int | str | None = None,
        user: str | None = None,
        password: str | None = None,
        dbname: str | None = None,
        pool_size: int = 10,
        timeout: float = 10,
        retry_for: float = 20,
        auto_migrate: bool = True,
    ) -> None:
        self.capacity = check_count(capacity, "capacity")
        tables = Tables(table_name, checkpoint_table_name, schema)
        if not all(isinstance(n, int | float) and n >= 0 for n in (timeout, retry_for)):
            raise InvalidInput("timeout and retry_for must be numbers of seconds")
        if not 0 < timeout <= 86_400:
            raise InvalidInput("timeout must be more than 0 seconds, and at most a day")
        settings = {
            "host": host,
            "port": port,
            "user": user,
            "password": password,
            "dbname": dbname,
        }
        connections = borrow(source)
        if connections is None:
            if not isinstance(source, str | None):
                raise InvalidInput(
                    "the source must be a URL, a libpq string, or a psycopg 3 pool or connection, "
                    f"not a {type(source).__name__}"
                )
            keywords = self._keywords = parse_conninfo(source or "", settings)
            connections = OwnPool(keywords, check_count(pool_size, "pool_size"), timeout)
        elif any(value is not None for value in settings.values()):
            raise InvalidInput("a pool or connection cannot be given together with host= and such")
        self._db = Database(connections, tables, timeout, retry_for, auto_migrate)
        # Handles outlive a store that is dropped, so what they share decides when to clean up.
        self._opened = ExitStack()
        self._opened.callback(connections.close)
        weakref.finalize(self._db, self._opened.close)
        self._target = f"{connections.description} table={tables.names['messages']}"
        self.reference = f"{self._target}#{os.urandom(8).hex()}"
        _open_stores[self.reference] = self

    @classmethod
    def embedded(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """A store on a private PostgreSQL in the folder `path`, fully provisioned."""
        from chatkeep._embedded import EmbeddedServer

        with ExitStack() as undo:
            server = EmbeddedServer(path)
            undo.callback(server.close)
            store = cls(server.conninfo, **options)
            undo.push(store._opened.pop_all())
            if store._db.auto_migrate:
                store.migrate()
            store._opened.push(undo.pop_all())
        return store

    @classmethod
    def find(cls, reference: str) -> "Store":
        """The open store that a `reference` names, or one on the same database and tables.

        A serialised adapter holds this reference, in place of an address and a password.
        """
        if (store := _open_stores.get(reference)) is not None:
            return store
        target = reference.rpartition("#")[0]
        for store in list(_open_stores.values()):
            # A store on a caller's connection would draw the adapter into their transaction.
            if store._target == target and store._db.source.reconnects:
                return store
        raise Unavailable(
            f"no open Store is on {target!r}; open one before using what was restored"
        )

    def conversation(
        self, id: Id, user_id: UserId = UNSET, overflow: OverflowHandler | None = None
    ) -> Conversation:
        """A handle, which checks the owner on every call unless `user_id` is left out."""
        key = check_id(id, "the conversation id")
        return Conversation(self._db, key, check_user(user_id), self.capacity, overflow)

    def _migrate(self, *, distributed: bool = False) -> Plan[None]:
        """Create, adopt or upgrade every table. With `distributed`, spread them over Citus."""
        found = yield from self._db.migrate(pauses=True, distributed=distributed)
        if not found.has_pauses:
            logging.getLogger("chatkeep").warning("pauses will not work: %s", found.pauses_error())

    migrate, amigrate = twins(_migrate)
    list_conversations, alist_conversations = twins(info.list_conversations)
    conversation_ids, aconversation_ids = twins(info.conversation_ids)
    search, asearch = twins(search_ops.search)
    pending_approvals, apending_approvals = twins(approvals.pending_approvals)
    delete_user, adelete_user = twins(retention.delete_user)
    purge, apurge = twins(retention.purge)
    prune_checkpoints, aprune_checkpoints = twins(prune.prune_checkpoints)
    delete_runs, adelete_runs = twins(prune.delete_runs)
    export, aexport = twins(export_ops.export)
    import_file, aimport_file = twins(files.import_file)
    import_from, aimport_from = twins(databases.import_from)
    doctor, adoctor = twins(doctor_ops.doctor)

    def close(self) -> None:
        """Close what the store opened. A caller's pool or connection stays open."""
        self._db.closed = True
        _open_stores.pop(self.reference, None)
        self._opened.close()

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.find, (self.reference,)

    def __repr__(self) -> str:
        return f"<Store {self._target}>"
