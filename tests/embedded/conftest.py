import os
import subprocess
import sys

import pytest

from chatkeep._embedded import EmbeddedServer

USER_PROCESS = """
import os, sys
from chatkeep._embedded import EmbeddedServer
server = EmbeddedServer(sys.argv[1])
print(server.conninfo, flush=True)
exec(sys.stdin.read())
"""


@pytest.fixture
def path(tmp_path):
    """Awkward on purpose, and under a folder that only its owner can enter, as /root is."""
    (tmp_path / "private").mkdir(mode=0o700)
    return tmp_path / "private" / ("long " * 25) / 'Zoë\'s "chat", $HOME'


@pytest.fixture
def open_server(path):
    opened = []

    def open_server(folder=path):
        opened.append(EmbeddedServer(folder))
        return opened[-1]

    yield open_server
    for server in opened:
        server.close()


@pytest.fixture
def start_user(path):
    """Starts a process that opens the folder, prints its conninfo, and runs the code it is sent."""
    started = []

    def start_user():
        started.append(
            subprocess.Popen(
                [sys.executable, "-c", USER_PROCESS, path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start_user
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def no_machine_postgres(monkeypatch):
    monkeypatch.setattr("chatkeep._embedded.binaries.INSTALL_FOLDERS", ())
    monkeypatch.setattr(os, "get_exec_path", lambda env=None: [])
