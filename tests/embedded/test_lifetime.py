"""The server runs exactly as long as someone uses it, and keeps what was committed."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.postgres import query
from tests.support.processes import process_table, wait_until


def postmaster(path):
    return int((path / "data" / "postmaster.pid").read_text().split()[0])


def keeper(path):
    return next(parent for pid, parent, _ in process_table() if pid == postmaster(path))


def gone(*pids):
    return set(pids).isdisjoint(pid for pid, _, _ in process_table())


def answers(conninfo):
    with suppress(psycopg.OperationalError):
        return query(conninfo, "SELECT 1") == [(1,)]
    return False


def test_the_last_close_stops_the_server_and_the_data_stays(open_server, path):
    first, second = open_server(), open_server()
    query(first.conninfo, "CREATE TABLE kept AS SELECT 1")
    pid = postmaster(path)
    first.close()
    first.close()
    with psycopg.connect(second.conninfo):
        second.close()
    assert gone(pid)
    assert not Path(conninfo_to_dict(first.conninfo)["host"]).parent.exists()
    assert query(open_server().conninfo, "TABLE kept") == [(1,)]


def test_processes_that_start_at_once_share_one_server(start_user):
    users = [start_user() for _ in range(4)]
    [conninfo] = {user.stdout.readline() for user in users}
    started = query(conninfo, "SELECT pg_postmaster_start_time()")
    for user in users[:-1]:
        user.communicate("server.close()")
    assert query(conninfo, "SELECT pg_postmaster_start_time()") == started


def test_users_may_come_while_others_go(open_server):
    def visit(_):
        server = open_server()
        answered = answers(server.conninfo)
        server.close()
        return answered

    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(visit, range(24)))


@pytest.mark.parametrize("ending", ["pass", "os._exit(0)", "os.killpg(0, 9)"])
def test_nothing_is_left_however_the_last_user_ends(start_user, path, ending):
    user = start_user()
    sockets = Path(conninfo_to_dict(user.stdout.readline())["host"])
    pids = postmaster(path), keeper(path)
    user.communicate(ending)
    assert wait_until(lambda: gone(*pids))
    assert not sockets.parent.exists()


def test_opens_straight_after_its_owner_was_killed(start_user, open_server):
    user = start_user()
    query(user.stdout.readline(), "CREATE TABLE kept AS SELECT 1")
    user.kill()
    user.wait()
    assert query(open_server().conninfo, "TABLE kept") == [(1,)]


def test_opens_after_a_kill_during_the_first_start(start_user, open_server, path):
    user = start_user()
    wait_until(lambda: any(path.glob("*/PG_VERSION")))
    os.killpg(user.pid, signal.SIGKILL)
    user.wait()
    assert answers(open_server().conninfo)


def test_ctrl_c_in_the_first_users_terminal_spares_the_others(start_user, open_server):
    user = start_user()
    user.stdout.readline()
    with psycopg.connect(open_server().conninfo) as connection:
        os.killpg(user.pid, signal.SIGINT)
        user.communicate()
        assert connection.execute("SELECT 1 FROM pg_sleep(0.2)").fetchall() == [(1,)]


@pytest.mark.parametrize("ending", ["server.close(); sys.exit()", "sys.exit()"])
def test_a_forked_child_leaves_its_parents_server_running(start_user, ending):
    output, _ = start_user().communicate(
        "import psycopg\n"
        f"if not os.fork(): {ending}\n"
        "os.wait()\n"
        "print(psycopg.connect(server.conninfo).execute('SELECT 42 FROM pg_sleep(0.2)').fetchone())"
    )
    assert output.endswith("(42,)\n")


def test_a_forked_child_keeps_the_server_after_its_parent_has_left(start_user):
    output, _ = start_user().communicate(
        "import psycopg\n"
        "parent_alive, held = os.pipe()\n"
        "if os.fork(): server.close(); sys.exit()\n"
        "os.close(held); os.read(parent_alive, 1)\n"
        "print(psycopg.connect(server.conninfo).execute('SELECT 42').fetchone())"
    )
    assert output.endswith("(42,)\n")


def test_a_killed_server_comes_back_for_its_users(open_server, path):
    conninfo = open_server().conninfo
    query(conninfo, "CREATE TABLE kept AS SELECT 1")
    pid = postmaster(path)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: gone(pid) and answers(conninfo))
    assert query(conninfo, "TABLE kept") == [(1,)]


def test_a_server_without_a_keeper_is_replaced(open_server, path):
    first = open_server()
    orphan, its_keeper = postmaster(path), keeper(path)
    os.kill(its_keeper, signal.SIGKILL)
    wait_until(lambda: gone(its_keeper))
    open_server()
    assert gone(orphan)
    assert answers(first.conninfo)


def test_recovers_after_a_crash_that_left_another_programs_pid(open_server, path):
    server = open_server()
    query(server.conninfo, "CREATE TABLE kept AS SELECT 1")
    pids = keeper(path), postmaster(path)
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: gone(*pids))
    server.close()
    other = path.with_name("other")
    open_server(other)
    pid_file = path / "data" / "postmaster.pid"
    pid_file.write_text(pid_file.read_text().replace(str(pids[1]), str(postmaster(other)), 1))
    assert query(open_server().conninfo, "TABLE kept") == [(1,)]


def test_the_server_stops_even_if_its_folder_was_deleted(open_server, path):
    server = open_server()
    pids = postmaster(path), keeper(path)
    shutil.rmtree(path)
    server.close()
    assert wait_until(lambda: gone(*pids))
