"""The parts of a memory that are code, such as an LLM, across serialisation.

They may hold API keys, so only their names are written. An agent serialises its `Context` between
two runs, so a restored memory takes them from a live memory of the same conversation.
"""

import logging
from typing import Any, Final
from weakref import WeakValueDictionary

from llama_index.core.memory import BaseMemory

from chatkeep_llamaindex.scope import Scope

LEFT_OUT: Final = "left_out"
_live: Final[WeakValueDictionary[tuple[Any, ...], BaseMemory]] = WeakValueDictionary()


def _place(cls: type, scope: Scope, key: str) -> tuple[Any, ...]:
    return cls, scope.store.reference, scope.user_id, key


def offer_parts(memory: BaseMemory, scope: Scope, key: str) -> None:
    _live[_place(type(memory), scope, key)] = memory


def with_parts(cls: type, fields: dict[str, Any], scope: Scope, key: str) -> dict[str, Any]:
    """The arguments that restore a memory from its serialised `fields`."""
    fields = dict(fields)
    fields.pop("class_name", None)
    missing = [name for name in fields.pop(LEFT_OUT, ()) if name not in fields]
    if (twin := _live.get(_place(cls, scope, key))) is not None:
        return fields | {name: getattr(twin, name) for name in missing}
    if missing:
        logging.getLogger("chatkeep").warning(
            "the memory of conversation %r was restored without its %s; pass them to from_dict, "
            "or make the memory before restoring",
            key,
            ", ".join(missing),
        )
    return fields
