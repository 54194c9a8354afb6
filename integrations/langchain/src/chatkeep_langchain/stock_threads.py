"""A thread's latest state, read by LangGraph's `PostgresSaver` and written by ours."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Final

import ormsgpack
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from chatkeep import Store
from chatkeep_langchain.checkpoints.deltas import replay
from chatkeep_langchain.checkpoints.format import is_snapshot
from chatkeep_langchain.checkpoints.writing import DELTA_COUNTERS
from chatkeep_langchain.saver import ChatkeepSaver

# Gives the path of each task of a thread, namespace and checkpoint.
TaskPaths = Callable[[str, str, str], dict[str, str]]

_FRAMEWORK: Final = frozenset({"langchain_core", "langgraph"})
_STOCK: Final = JsonPlusSerializer()


def _packages(code: int, data: bytes) -> set[str]:
    """The packages of the classes that a serialised object is made of."""
    found: set[str] = set()
    fields = ormsgpack.unpackb(
        data,
        ext_hook=lambda *inner: found.update(_packages(*inner)),
        option=ormsgpack.OPT_NON_STR_KEYS,
    )
    match fields:
        case [str(module), str(), _, *_]:
            found.add(module.partition(".")[0])
    return found


def _revive(code: int, data: bytes) -> Any:
    """The app's own objects stay bytes. Without their classes they would turn into plain data."""
    packed = ormsgpack.Ext(code, data)
    packages = _packages(code, data)
    if packages - _FRAMEWORK - sys.stdlib_module_names or (packages and not packages & _FRAMEWORK):
        return packed
    return _STOCK.loads_typed(("msgpack", ormsgpack.packb(packed)))


def _numbered(versions: dict[str, Any]) -> dict[str, Any]:
    """The stock saver's versions are a counter, a dot and a random number."""
    return {channel: int(str(version).partition(".")[0]) for channel, version in versions.items()}


@dataclass
class Thread:
    # For each graph, the root first: its latest checkpoint, after those that it is built on.
    chains: list[list[CheckpointTuple]]
    task_paths: TaskPaths

    @property
    def saved_at(self) -> datetime:
        return max(datetime.fromisoformat(chain[-1].checkpoint["ts"]) for chain in self.chains)

    @property
    def message_count(self) -> int:
        messages: Any = []
        for saved in self.chains[0]:
            messages = saved.checkpoint["channel_values"].get("messages", messages)
            messages = messages.value if is_snapshot(messages) else messages
            writes = [value for _, name, value in saved.pending_writes or () if name == "messages"]
            messages = replay([], [messages, *writes])
        return len(messages)

    def write(self, store: Store) -> None:
        saver = ChatkeepSaver(store)
        for chain in self.chains:
            place: dict[str, Any] = {**chain[0].config["configurable"], "checkpoint_id": None}
            config: RunnableConfig = {"configurable": place}
            for saved in chain:
                checkpoint = saved.checkpoint.copy()
                versions = checkpoint["channel_versions"] = _numbered(
                    checkpoint["channel_versions"]
                )
                seen = checkpoint["versions_seen"]
                checkpoint["versions_seen"] = {node: _numbered(seen[node]) for node in seen}
                config = saver.put(config, checkpoint, saved.metadata, versions)
                # Interrupts and the like have fixed numbers, and must not shift those of the rest.
                groups = defaultdict(list)
                for task_id, channel, value in saved.pending_writes or ():
                    groups[task_id, channel in WRITES_IDX_MAP].append((channel, value))
                paths = self.task_paths(
                    place["thread_id"], place["checkpoint_ns"], checkpoint["id"]
                )
                for (task_id, _), writes in groups.items():
                    saver.put_writes(config, writes, task_id, paths[task_id])


class ThreadReader:
    def __init__(self, connection: Any, task_paths: TaskPaths) -> None:
        self._saver = PostgresSaver(
            connection, serde=JsonPlusSerializer(__unpack_ext_hook__=_revive)
        )
        self._task_paths = task_paths

    def __call__(self, thread_id: str, namespaces: list[str]) -> Thread:
        return Thread(
            [self._chain(thread_id, name) for name in sorted(namespaces)], self._task_paths
        )

    def _chain(self, thread_id: str, namespace: str) -> list[CheckpointTuple]:
        """A `DeltaChannel`'s value is the writes since its last snapshot, so they come too."""
        config: RunnableConfig | None
        config = {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace}}
        chain: list[CheckpointTuple] = []
        deltas, snapshots, are_all_named = set[str](), set[str](), False
        while config and (saved := self._saver.get_tuple(config)):
            chain.append(saved)
            if not are_all_named:
                metadata: Any = saved.metadata
                deltas.update(metadata.get(DELTA_COUNTERS, ()))
                # A checkpoint that a run did not make may say nothing of them.
                are_all_named = bool(deltas) or metadata.get("source") == "loop"
            snapshots.update(saved.checkpoint["channel_values"])
            config = None if are_all_named and deltas <= snapshots else saved.parent_config
        return chain[::-1] if deltas - chain[0].checkpoint["channel_values"].keys() else chain[:1]
