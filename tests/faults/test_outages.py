"""The server restarts, dies or falls silent, or the pool runs dry."""

import asyncio
import itertools
import threading
import time

import pytest
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from chatkeep import Message, Unavailable
from tests.support.processes import wait_until
from tests.support.ways import WAYS, transcript

BRIEF = {"timeout": 0.2, "retry_for": 0}


def test_the_call_after_a_restart_succeeds(way, server, server_database, open_store):
    door = way(open_store(server_database))
    door.add("k", "before")
    server.restart()
    door.add("k", "after")
    assert door.read("k") == ["before", "after"]


def test_the_call_after_idle_backends_are_terminated_succeeds(way, backends, open_store, threads):
    door = way(open_store(backends.url))
    list(threads.map(door.add, "abcdefgh", "12345678"))
    assert backends.terminate()
    assert door.read("a") == ["1"]
    assert backends.terminate()
    door.add("a", "after")
    assert backends.terminate()
    assert door.read("a") == ["1", "after"]


def test_a_callers_pool_of_dead_connections_recovers(way, backends, open_store):
    with ConnectionPool(backends.url, min_size=4, open=False) as pool:
        pool.wait()
        door = way(open_store(pool))
        door.add("k", "before")
        assert len(backends.terminate()) == 4
        door.add("k", "after")
        assert door.read("k") == ["before", "after"]


async def test_a_callers_async_pool_of_dead_connections_recovers(async_way, backends, open_store):
    async with AsyncConnectionPool(backends.url, min_size=4, open=False) as pool:
        await pool.wait()
        door = async_way(open_store(pool))
        await door.aadd("k", "before")
        assert len(backends.terminate()) == 4
        await door.aadd("k", "after")
        assert await door.aread("k") == ["before", "after"]


def test_every_acknowledged_write_survives_a_kill_under_load(own_server, open_store, threads):
    store, stop = open_store(own_server.url()), threading.Event()
    acknowledged = {name: [] for name in WAYS}

    def write(name):
        door = WAYS[name](store)
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            door.add(name, f"q{number}", f"a{number}")
            acknowledged[name] += f"q{number}", f"a{number}"

    def each_writes_again():
        counts = {name: len(texts) for name, texts in acknowledged.items()}
        wait_until(
            lambda: (
                any(writer.done() for writer in writers)
                or all(len(acknowledged[name]) > count + 2 for name, count in counts.items())
            )
        )

    writers = [threads.submit(write, name) for name in WAYS]
    try:
        for _ in range(2):
            each_writes_again()
            own_server.kill()
            own_server.start()
        each_writes_again()
    finally:
        stop.set()
    for writer in writers:
        writer.result()  # the outage was short, so no call failed either
    assert {name: transcript(store, name) for name in WAYS} == acknowledged


def test_a_silent_server_is_reported_and_then_used_again(store, proxy, open_store, threads):
    doors = [way(open_store(proxy.url, **BRIEF)) for way in WAYS.values()]
    for door in doors:
        wait_until(lambda door=door: succeeds(door.read, "k"))
    proxy.stall()
    for call in [threads.submit(door.read, "k") for door in doors]:
        assert isinstance(call.exception(), Unavailable)
        assert "did not answer for 0.2 s" in str(call.exception())
    proxy.resume()
    store.conversation("k").add(Message("user", "back"))
    for door in doors:
        wait_until(lambda door=door: succeeds(door.read, "k"))
        assert door.read("k") == ["back"]


def succeeds(call, *args):
    """With so brief a time-out, a busy machine may fail a healthy call."""
    try:
        call(*args)
    except Unavailable:
        return False
    return True


def test_by_default_a_silent_server_is_given_up_on_in_the_stated_time(
    store, proxy, open_store, threads
):
    doors = {name: way(open_store(proxy.url)) for name, way in WAYS.items()}
    for name, door in doors.items():
        door.add(name, "before")
    proxy.stall()
    started = time.monotonic()
    calls = [threads.submit(door.add, name, "during") for name, door in doors.items()]
    try:
        errors = [call.exception(timeout=started + 45 - time.monotonic()) for call in calls]
    finally:
        proxy.resume()
    assert time.monotonic() - started > 19
    assert all(isinstance(error, Unavailable) for error in errors), errors


def test_a_stopped_server_is_reported_with_its_cause(server, server_database, open_store):
    server.stop()
    for way in WAYS.values():
        with pytest.raises(Unavailable, match=f"port {server.port} failed"):
            way(open_store(server_database, retry_for=0.1)).add("k", "lost")


def test_an_exhausted_pool_is_reported(way, store, url, open_store):
    with ConnectionPool(url, min_size=1, open=False) as pool, pool.connection():
        door = way(open_store(pool, **BRIEF))
        with pytest.raises(Unavailable, match=r"came free in 0\.2 s"):
            door.add("k", "lost")
    assert transcript(store, "k") == []


async def test_an_exhausted_async_pool_is_reported(url, open_store):
    async with AsyncConnectionPool(url, min_size=1, open=False) as pool, pool.connection():
        with pytest.raises(Unavailable, match=r"came free in 0\.2 s"):
            await open_store(pool, **BRIEF).conversation("k").amessages()


async def test_queued_tasks_time_out_together_rather_than_in_turn(store, proxy, open_store):
    stalled = open_store(proxy.url, pool_size=2, **BRIEF)
    proxy.stall()
    calls = [stalled.conversation(number).aupdate(title="t") for number in range(100)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, Unavailable) for error in errors)
    assert sum("came free" in str(error) for error in errors) >= 98


def test_a_write_that_timed_out_on_a_lock_does_not_land_later(way, backends, blocked, open_store):
    way(open_store(backends.url)).add("k", "first")
    door = way(open_store(backends.url, **BRIEF))
    with blocked("k"):
        with pytest.raises(Unavailable):
            door.add("k", "late")
        assert set(backends.states()) == {"idle"}
    assert transcript(open_store(backends.url), "k") == ["first"]
