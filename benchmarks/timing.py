"""Timing the sides of a comparison in turn, and the table of results."""

import gc
import inspect
import statistics
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter


async def done(result):
    """Lets one piece of code drive a sync call or an async one."""
    return await result if inspect.isawaitable(result) else result


def twin(target, name, mode):
    return getattr(target, "a" * (mode == "async") + name)


@contextmanager
def own_data_frozen():
    """The collector stays on, but no side pays for its walks over the benchmark's own data."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


async def in_turn(*sides, check=True):
    """Seconds for each call of each side. The sides take turns, and must return equal results.

    The first tenth of the calls warms connections and plans up, and is not counted.
    """
    times = [[] for _ in sides]
    with own_data_frozen():
        for number, calls in enumerate(zip(*sides, strict=True)):
            results = []
            for offset in range(len(calls)):
                side = (number + offset) % len(calls)
                started = perf_counter()
                results.append(await done(calls[side]()))
                times[side].append(perf_counter() - started)
            if check and any(result != results[0] for result in results):
                raise AssertionError("the sides returned different messages")
    return [side[len(side) // 10 :] for side in times]


def p99(times):
    return sorted(times)[int(len(times) * 0.99)]


def ms(seconds):
    return f"{seconds * 1000:,.{2 if seconds < 0.01 else 1 if seconds < 1 else 0}f}"


@dataclass
class Race:
    """chatkeep against a peer, which it should beat by the factor `target`."""

    work: str
    peer: str
    ours: list
    theirs: list
    target: float | None
    floor: float | None = None

    HEADER = "work", "peer", "chatkeep ms (p99)", "peer ms (p99)", "floor ms", "ratio", "target"

    @property
    def ratio(self):
        return statistics.median(self.theirs) / statistics.median(self.ours)

    def cells(self):
        sides = [f"{ms(statistics.median(t))} ({ms(p99(t))})" for t in (self.ours, self.theirs)]
        missed = self.target and self.ratio < self.target
        target = f"{self.target:g}x{', **missed**' * bool(missed)}" if self.target else ""
        floor = ms(self.floor) if self.floor else ""
        return self.work, self.peer, *sides, floor, f"{self.ratio:.2f}x", target


@dataclass
class Figure:
    """One measurement, and the bound that it should keep."""

    work: str
    measured: str
    target: str = ""
    met: bool = True

    HEADER = "work", "measured", "target"

    def cells(self):
        return self.work, self.measured, self.target + ", **missed**" * (not self.met)


def growth(work, small, large, most):
    small, large = statistics.median(small), statistics.median(large)
    measured = f"{ms(large)} ms against {ms(small)} ms: {large / small:.2f}x"
    return Figure(work, measured, f"at most {most:g}x", large / small <= most)


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
