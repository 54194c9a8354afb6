"""Any LLM as the summariser."""

import logging
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.llms import LLM

from chatkeep import ChatkeepError, Compacted, Conversation, Message, OverflowHandler, Summarize
from chatkeep.overflow import SUMMARY_PROMPT, as_transcript
from chatkeep.plans import Plan, plan


def summarize(llm: LLM, *, prompt: str = SUMMARY_PROMPT, **options: Any) -> Summarize:
    """A `Summarize` handler that asks `llm`. `options` are those of `Summarize`."""

    def request(messages: list[Message]) -> list[ChatMessage]:
        return [ChatMessage(prompt, role="system"), ChatMessage(as_transcript(messages))]

    def ask(messages: list[Message]) -> str:
        return llm.chat(request(messages)).message.content or ""

    async def aask(messages: list[Message]) -> str:
        return (await llm.achat(request(messages))).message.content or ""

    return Summarize(ask, afn=aask, **options)


def try_to_compact(chat: Conversation, handler: OverflowHandler) -> Plan[Compacted]:
    """A failure hides nothing and loses nothing, so it does not fail the turn."""
    try:
        return (yield from plan(chat.compact, handler, only_if_over=True))
    except Exception as error:
        # The text of a summariser's error may quote the conversation, or a key.
        logging.getLogger("chatkeep").warning(
            "conversation %r was not compacted (%s); the next turn tries again",
            chat.id,
            error if isinstance(error, ChatkeepError) else type(error).__name__,
        )
        return Compacted()
