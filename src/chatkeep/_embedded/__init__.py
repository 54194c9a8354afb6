"""A private PostgreSQL in a folder, shared by the processes that open it."""

import os

from chatkeep.errors import Unavailable

if os.name != "posix":
    raise Unavailable(
        "The embedded server needs Linux or macOS. Give Store a server's URL instead."
    )

from chatkeep._embedded.server import EmbeddedServer

__all__ = ["EmbeddedServer"]
