"""Logic written once, for sync and async callers.

A plan is a generator. Where it has to wait, it yields a sync function, its async twin and their
arguments; the driver calls the one that suits the caller and sends the result back.
"""

from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

Step: TypeAlias = tuple[Callable[..., Any], Callable[..., Awaitable[Any]], tuple[Any, ...]]
Plan: TypeAlias = Generator[Step, Any, T]


def either(sync: Callable[..., T], twin: Callable[..., Awaitable[T]], *args: Any) -> Plan[T]:
    """Call `sync(*args)` for a sync caller, and await `twin(*args)` for an async one."""
    result: T = yield sync, twin, args
    return result


def run(plan: Plan[T]) -> T:
    try:
        sync, _, args = next(plan)
        while True:
            try:
                value = sync(*args)
            except BaseException as error:
                sync, _, args = plan.throw(error)
            else:
                sync, _, args = plan.send(value)
    except StopIteration as stop:
        result: T = stop.value
        return result


async def arun(plan: Plan[T]) -> T:
    try:
        _, twin, args = next(plan)
        while True:
            try:
                value = await twin(*args)
            except BaseException as error:
                _, twin, args = plan.throw(error)
            else:
                _, twin, args = plan.send(value)
    except StopIteration as stop:
        result: T = stop.value
        return result


def twins(
    make_plan: Callable[P, Plan[T]],
) -> tuple[Callable[P, T], Callable[P, Coroutine[Any, Any, T]]]:
    """The sync and the async function that carry out a plan."""

    @wraps(make_plan)
    def sync(*args: P.args, **kwargs: P.kwargs) -> T:
        return run(make_plan(*args, **kwargs))

    @wraps(make_plan)
    async def twin(*args: P.args, **kwargs: P.kwargs) -> T:
        return await arun(make_plan(*args, **kwargs))

    sync.__name__ = make_plan.__name__.lstrip("_")
    twin.__name__ = f"a{sync.__name__}"
    return sync, twin


def plan(method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
    """The plan behind a sync method made by `twins`: `yield from plan(chat.add, message)`."""
    bound: Any = method
    steps: Plan[T] = bound.__wrapped__(bound.__self__, *args, **kwargs)
    return steps
