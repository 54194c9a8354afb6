"""The conversation that a run's config names."""

from typing import Any

from langchain_core.runnables import RunnableConfig

from chatkeep import UNSET, Conversation, InvalidInput, OverflowHandler, Store


def thread_of(config: RunnableConfig) -> dict[str, Any]:
    """The thread, and the user if one is named."""
    given = config.get("configurable", {})
    if "thread_id" not in given:
        raise InvalidInput('the config needs a thread: {"configurable": {"thread_id": ...}}')
    return {key: given[key] for key in ("thread_id", "user_id") if key in given}


def conversation_of(
    store: Store, config: RunnableConfig, overflow: OverflowHandler | None = None
) -> Conversation:
    thread = thread_of(config)
    return store.conversation(thread["thread_id"], thread.get("user_id", UNSET), overflow)
