"""The store's capacity in LangChain's terms, and a chat model as the summariser."""

from collections.abc import Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import (
    BaseMessage,
    HumanMessage,
    MessageLikeRepresentation,
    SystemMessage,
    trim_messages,
)
from langchain_core.runnables import Runnable, RunnableConfig

from chatkeep import Message, Store, Summarize
from chatkeep.overflow import SUMMARY_PROMPT, as_transcript


def trimmer(store: Store) -> Runnable[Sequence[MessageLikeRepresentation], list[BaseMessage]]:
    """`trim_messages` at the store's capacity: the system message, then whole turns."""

    def count(messages: list[BaseMessage]) -> int:
        return sum(not isinstance(message, SystemMessage) for message in messages)

    runnable: Runnable[Sequence[MessageLikeRepresentation], list[BaseMessage]] = trim_messages(
        max_tokens=store.capacity, token_counter=count, include_system=True, start_on="human"
    )
    return runnable


def summarize(model: BaseChatModel, *, prompt: str = SUMMARY_PROMPT, **options: Any) -> Summarize:
    """A `Summarize` handler that asks `model`. `options` are those of `Summarize`."""
    # LangGraph would otherwise stream the summary to the user, as part of the agent's reply.
    config: RunnableConfig = {"tags": ["nostream"], "run_name": "summarize"}

    def request(messages: list[Message]) -> list[BaseMessage]:
        return [SystemMessage(prompt), HumanMessage(as_transcript(messages))]

    def ask(messages: list[Message]) -> str:
        return str(model.invoke(request(messages), config).text)

    async def aask(messages: list[Message]) -> str:
        return str((await model.ainvoke(request(messages), config)).text)

    return Summarize(ask, afn=aask, **options)
