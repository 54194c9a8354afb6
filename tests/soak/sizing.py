"""python -m tests.soak.sizing: bytes on disk per message, as docs/production.md quotes them."""

import random
import string
import uuid

from chatkeep import Store
from tests.support.postgres import Server, query
from tests.support.ways import WAYS

TURNS, QUESTION, ANSWER = 25, 100, 700
SIZES = """
    SELECT sum(pg_table_size(relid)) FILTER (WHERE relname = %s),
        sum(pg_indexes_size(relid)) FILTER (WHERE relname = %s), sum(pg_total_relation_size(relid))
    FROM pg_stat_user_tables WHERE starts_with(relname, %s)
"""


def measure(url, way, conversations):
    chance, table = random.Random(0), way.removesuffix("-sync")
    keys = [str(uuid.UUID(int=chance.getrandbits(128))) for _ in range(conversations)]
    with Store(url, table_name=table) as store:
        door = WAYS[way](store)
        for _ in range(TURNS):  # interleaved, as live traffic is
            for key in keys:
                texts = (chance.choices(string.ascii_letters, k=n) for n in (QUESTION, ANSWER))
                door.add(key, *map("".join, texts))
    [sizes] = query(url, SIZES, table, table, table)
    rows, indexes, total = (round(size / (conversations * TURNS * 2)) for size in sizes)
    print(f"{table}: rows {rows}, indexes {indexes}, other {total - rows - indexes}, all {total}")


if __name__ == "__main__":
    with Server(fsync="off") as server:
        measure(server.url(), "core-sync", 2000)
        measure(server.url(), "saver-sync", 100)
