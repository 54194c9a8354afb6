"""Writers pile up on one locked conversation, and the others go on."""

import asyncio

from psycopg_pool import AsyncConnectionPool, ConnectionPool

from tests.support.processes import wait_until
from tests.support.ways import transcript

WRITERS = [f"{number:02}" for number in range(25)]


def pile_up(door, backends, blocked, threads):
    door.add("stuck", "first")
    with blocked("stuck"):
        writes = [threads.submit(door.add, "stuck", text) for text in WRITERS]
        wait_until(lambda: all(w.running() for w in writes) and "active" in backends.states())
        for number in range(5):
            door.add(f"free {number}", "q", "a")
            door.replace(f"free {number}", "new")
            assert door.read(f"free {number}") == ["new"]
        assert door.read("stuck") == ["first"]
        assert not any(write.done() for write in writes)
    for write in writes:
        write.result()
    assert sorted(transcript(door.store, "stuck")) == [*WRITERS, "first"]


def test_threads_and_their_loops_on_the_default_pool(way, backends, blocked, threads, open_store):
    pile_up(way(open_store(backends.url)), backends, blocked, threads)


def test_threads_on_a_callers_pool(sync_way, backends, blocked, threads, open_store):
    with ConnectionPool(backends.url, open=False) as pool:
        pile_up(sync_way(open_store(pool)), backends, blocked, threads)


async def pile_up_tasks(door, backends, blocked):
    await door.aadd("stuck", "first")
    with blocked("stuck"):
        writes = [asyncio.create_task(door.aadd("stuck", text)) for text in WRITERS]
        await asyncio.to_thread(wait_until, lambda: "active" in backends.states())
        for number in range(5):
            await door.aadd(f"free {number}", "q", "a")
            assert await door.aread(f"free {number}") == ["q", "a"]
        assert not any(write.done() for write in writes)
    await asyncio.gather(*writes)


async def test_tasks_on_the_default_pool(async_way, store, backends, blocked, open_store):
    await pile_up_tasks(async_way(open_store(backends.url)), backends, blocked)
    assert sorted(transcript(store, "stuck")) == [*WRITERS, "first"]


async def test_tasks_on_a_callers_async_pool(async_way, store, backends, blocked, open_store):
    async with AsyncConnectionPool(backends.url, open=False) as pool:
        await pile_up_tasks(async_way(open_store(pool)), backends, blocked)
    assert sorted(transcript(store, "stuck")) == [*WRITERS, "first"]
