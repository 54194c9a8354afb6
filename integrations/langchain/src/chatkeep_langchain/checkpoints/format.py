"""The bytes of a checkpoint, a write and a value.

Each is a MessagePack array around what the saver's serializer wrote.
"""

from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Self

import msgspec
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.base import SerializerProtocol

_pack: Final = msgspec.msgpack.Encoder().encode
_unpack: Final = msgspec.msgpack.Decoder().decode
_SEEN: Final = "__chatkeep_seen__ "


class Stored(NamedTuple):
    value: Any
    has_references: bool


@dataclass(frozen=True, slots=True)
class Format:
    serde: SerializerProtocol
    messages_key: str

    def dump_value(self, value: Any, has_references: bool) -> bytes:
        return _pack((*self.serde.dumps_typed(value), has_references))

    def load_value(self, blob: bytes) -> Stored:
        kind, data, has_references = _unpack(blob)
        return Stored(self.serde.loads_typed((kind, data)), has_references)

    def dump_write(self, task_path: str, channel: str, value: Any, has_references: bool) -> bytes:
        return _pack((task_path, channel, self.dump_value(value, has_references)))

    def load_write(self, body: bytes) -> tuple[str, str, bytes]:
        """The task's path, the channel, and the value's blob."""
        task_path, channel, blob = _unpack(body)
        return task_path, channel, blob

    def dump_checkpoint(
        self, checkpoint: Checkpoint, metadata: dict[str, Any], entries: dict[str, bytes | str]
    ) -> bytes:
        """`entries` has each channel's blob, or the id under which a large one is stored."""
        rest = {key: v for key, v in checkpoint.items() if key not in ("id", "channel_values")}
        return _pack((*self.serde.dumps_typed((rest, metadata)), entries))

    def load_checkpoint(self, body: bytes) -> tuple[Any, Any, dict[str, bytes | str]]:
        kind, data, entries = _unpack(body)
        rest, metadata = self.serde.loads_typed((kind, data))
        return rest, metadata, entries


def is_snapshot(value: Any) -> bool:
    """Whether this is a `DeltaChannel`'s whole value, whose class LangGraph keeps private."""
    return type(value).__name__ == "_DeltaSnapshot"


class Seen(NamedTuple):
    """The list that a run was given, where that is not the one its checkpoint was put with.

    It rides in `versions_seen`, which the graph copies from each checkpoint to the next. So a
    run tells the saver what it has read, whoever else has read the thread meanwhile.
    """

    state_id: str
    visible: list[range]

    def mark(self, checkpoint: Checkpoint) -> None:
        ends = [(span.start, span.stop) for span in self.visible]
        checkpoint["versions_seen"][
            _SEEN + msgspec.json.encode((self.state_id, ends)).decode()
        ] = {}

    @classmethod
    def take(cls, checkpoint: Checkpoint) -> tuple[Self | None, Checkpoint]:
        """The mark, if there is one, and the checkpoint without it."""
        for key in checkpoint["versions_seen"]:
            if key.startswith(_SEEN):
                state_id, ends = msgspec.json.decode(key.removeprefix(_SEEN))
                clean = checkpoint.copy()
                clean["versions_seen"] = dict(checkpoint["versions_seen"])
                del clean["versions_seen"][key]
                return cls(state_id, [range(*pair) for pair in ends]), clean
        return None, checkpoint
