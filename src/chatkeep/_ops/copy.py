"""Copying a conversation under a new id."""

from typing import Final

from chatkeep._checks import UNSET, Id, check_id
from chatkeep._db.work import Later, Op
from chatkeep._ops.handle import Handle, check_owner
from chatkeep._ops.head import Head, change, lock
from chatkeep._ops.info import info
from chatkeep.errors import InvalidInput
from chatkeep.plans import Plan

# Positions stay as they are, so the visible list and the checkpoints hold for the copy too.
_COLUMNS: Final = {
    "{messages}": "position, message_role, message_json, created_at, write_token",
    "{states}": (
        "namespace, state_id, parent_id, run_id, needs_parent, listed, mentioned, value_ids, body"
    ),
    "{state_writes}": "namespace, state_id, task_id, number, mentioned, body",
    "{state_values}": "value_id, body",
    # A call that has run must not run again in the copy.
    "{claims}": "call_id, scope, tool_name, holder, started, outcome, claimed_at",
}
_LABELS: Final = "SELECT title, metadata_json FROM {conversations} WHERE message_key = $1"
_SET_LABELS: Final = Later("""
    UPDATE {conversations} SET title = $2, metadata_json = $3 WHERE message_key = $1
""")


def copy(chat: Handle, new_id: Id) -> Plan[bool]:
    """Copy the messages and agent state to a new conversation of the same owner.

    False if there is nothing to copy. Pause state is not copied.
    """
    key = check_id(new_id, "the new conversation id")
    if (found := (yield from info(chat))) is None:
        return False
    target = Handle(chat._db, key, found.user_id, chat.capacity, None)

    def body(head: Head) -> Op[bool]:
        if head.revision or head.last_position:
            raise InvalidInput(f"conversation {key!r} exists already; copy to a new id")
        source = yield from lock(Handle(chat._db, chat.id, UNSET, 1, None), create=False)
        if source is None:
            raise InvalidInput(f"conversation {chat.id!r} was deleted while it was being copied")
        check_owner(target, source.user_id)
        for table, columns in _COLUMNS.items():
            order = "ORDER BY position, id" if table == "{messages}" else ""
            select = f"SELECT $2::text, {columns} FROM {table} WHERE message_key = $1 {order}"
            yield Later(f"INSERT INTO {table} (message_key, {columns}) {select}"), chat.id, key
        yield _SET_LABELS, key, *(yield _LABELS, chat.id).all()[0]
        head.message_count, head.last_position = source.message_count, source.last_position
        head.visible, head.pinned_digest = source.visible, source.pinned_digest
        head.derived_title = source.derived_title
        return True

    return (yield from change(target, body))
