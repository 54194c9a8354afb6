"""A detached process that runs the server for as long as anyone holds the users' lock.

It runs as a script, on the standard library alone, with its plan as JSON on standard input.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

RESTART_DELAY_SECONDS = 1


def data_argument(data: Path, descriptor: int) -> str:
    """How a PostgreSQL program that inherits `descriptor` should name the data folder.

    Root's stand-in account may not be allowed through the folders above, such as /root.
    By way of the open descriptor it needs no rights to them.
    """
    return f"/proc/self/fd/{descriptor}" if os.geteuid() == 0 else str(data)


def start_server(plan: dict[str, Any]) -> subprocess.Popen[bytes]:
    data = Path(plan["data"])
    descriptor = os.open(data, os.O_RDONLY)
    try:
        # Every server process inherits this lock, so getting it proves that the last one is gone.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        remove_stale_pid_files(data, plan)
        command = [*plan["command"], "-D", data_argument(data, descriptor)]
        return subprocess.Popen(command, pass_fds=[descriptor], **plan["options"])
    finally:
        os.close(descriptor)


def remove_stale_pid_files(data: Path, plan: dict[str, Any]) -> None:
    """After a reboot their pid may be another program's, and PostgreSQL would not start."""
    for path in [data / "postmaster.pid", *Path(plan["sockets"]).glob("*.lock")]:
        # A file that names no socket folder of ours is from a server that was started by hand.
        if path.exists() and f"\n{plan['runtime_prefix']}".encode() in path.read_bytes():
            path.unlink()


def keep(plan: dict[str, Any], users_lock: int) -> None:
    finished = threading.Event()
    changing_server = threading.Lock()
    server = start_server(plan)

    def stop_when_unused() -> None:
        # Kept until this process exits, so that a newcomer waits out the shutdown.
        fcntl.flock(users_lock, fcntl.LOCK_EX)
        with changing_server:
            finished.set()
            server.send_signal(signal.SIGINT)

    threading.Thread(target=stop_when_unused, daemon=True).start()
    # A server that was killed is started again. One that exited by itself had a reason to.
    while server.wait() < 0 and not finished.wait(RESTART_DELAY_SECONDS):
        with changing_server:
            if not finished.is_set():
                server = start_server(plan)


def main() -> None:
    plan = json.load(sys.stdin)
    users_lock = os.open(plan["users_lock"], os.O_RDONLY)
    keeper_lock = os.open(plan["keeper_lock"], os.O_RDONLY)
    fcntl.flock(keeper_lock, fcntl.LOCK_EX)
    if os.fork():
        os._exit(0)
    # The first user may have ignored or blocked signals that the server is stopped with.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        keep(plan, users_lock)
    finally:
        shutil.rmtree(plan["runtime"], ignore_errors=True)
        # Before the users' lock goes, or a newcomer could take this keeper for a working one.
        os.close(keeper_lock)


if __name__ == "__main__":
    main()
