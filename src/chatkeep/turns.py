"""What providers accept: whole turns, with every tool call followed by its results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, TypeAlias

from msgspec.structs import replace

from chatkeep.message import Message

TokenCounter: TypeAlias = Callable[[Message], int]

_TOKENS_PER_MESSAGE: Final = 4
_TOKENS_PER_ATTACHMENT: Final = 1000
_BYTES_PER_TOKEN: Final = 4


def estimate_tokens(message: Message) -> int:
    """A token for every 4 bytes of text and tool calls, 4 a message and 1,000 an attachment."""
    calls = "".join(f"{call.name}{call.arguments}" for call in message.tool_calls)
    attachments = 0
    if isinstance(message.content, list):
        attachments = sum(part.kind != "text" for part in message.parts)
        calls += "".join(str(block.get("content")) for block in _result_blocks(message))
    size = len((message.text + calls).encode(errors="replace"))
    return _TOKENS_PER_MESSAGE + -(-size // _BYTES_PER_TOKEN) + attachments * _TOKENS_PER_ATTACHMENT


def _result_blocks(message: Message) -> list[dict[Any, Any]]:
    """Anthropic's own form puts tool results in a user message."""
    if message.role != "user" or not isinstance(message.content, list):
        return []
    return [b for b in message.content if isinstance(b, dict) and b.get("type") == "tool_result"]


def starts_turn(message: Message) -> bool:
    return message.role == "user" and not message.summary and not _result_blocks(message)


def preamble_length(messages: Sequence[Message]) -> int:
    """How many system messages and summaries lead the list. No window or trim drops them."""
    for index, message in enumerate(messages):
        if message.role != "system" and not message.summary:
            return index
    return len(messages)


def _turns_newest_first(messages: Sequence[Message]) -> Iterator[range]:
    stop = len(messages)
    for index in reversed(range(stop)):
        if index == 0 or starts_turn(messages[index]):
            yield range(index, stop)
            stop = index


def start_of_newest(
    messages: Sequence[Message],
    max_messages: int | None,
    max_tokens: int | None = None,
    count_tokens: TokenCounter = estimate_tokens,
) -> int:
    """Where the newest whole turns that fit begin. The newest turn always does fit."""
    start, count, tokens = len(messages), 0, 0
    for turn in _turns_newest_first(messages):
        for index in turn:
            count += messages[index].role != "system"
            tokens += 0 if max_tokens is None else count_tokens(messages[index])
        too_many = max_messages is not None and count > max_messages
        if start < len(messages) and (too_many or (max_tokens is not None and tokens > max_tokens)):
            break
        start = turn.start
    return start


def cut_between_turns(messages: Sequence[Message], count: int) -> int:
    """The first turn boundary at or after `count` that leaves the newest turn whole."""
    cut = None
    for turn in _turns_newest_first(messages):
        if cut is None or turn.start >= count:
            cut = turn.start
    return cut or 0


def repair(messages: Sequence[Message]) -> list[Message]:
    """The list with each tool result directly after its call, and neither without the other.

    Calls at the very end may still be answered, so they stay. A message that needs no change is
    the same object in the result.
    """
    groups: list[list[Message]] = []
    unanswered: dict[int, list[str | None]] = {}
    group_of_call: dict[str | None, int] = {}
    for message in messages:
        if message.role == "function":
            answers = [message.tool_call_id]
        else:
            answers = [str(block.get("tool_use_id")) for block in _result_blocks(message)]
        if not answers:
            if message.tool_calls:
                unanswered[len(groups)] = [call.id for call in message.tool_calls]
                group_of_call |= dict.fromkeys(unanswered[len(groups)], len(groups))
            groups.append([message])
            continue
        # Some providers give calls no id. Their results answer the message just before.
        index = group_of_call.get(answers[0] or "", len(groups) - 1)
        waiting = unanswered.get(index)
        if waiting is None:
            if answers == [None] and groups and groups[-1][0].role == "assistant":
                groups[-1].append(message)
        elif all(_answer(waiting, call_id) for call_id in answers):
            groups[index].append(message)
    repaired = []
    for index, group in enumerate(groups):
        if unanswered.get(index) and index < len(groups) - 1:
            group = [*_without_calls(group[0], unanswered[index]), *group[1:]]
        repaired += group
    return repaired


def _answer(waiting: list[str | None], call_id: str | None) -> bool:
    for index, waiting_id in enumerate(waiting):
        if waiting_id == call_id or not waiting_id or not call_id:
            del waiting[index]
            return True
    return False


def _without_calls(message: Message, call_ids: list[str | None]) -> list[Message]:
    calls, dropping = [], list(call_ids)
    for call in reversed(message.tool_calls):
        if call.id in dropping:
            dropping.remove(call.id)
        else:
            calls.append(call)
    content = message.content
    if isinstance(content, list):
        named = [call_id for call_id in call_ids if call_id]
        content = [
            block
            for block in content
            if isinstance(block, str) or block.get("call_id", block.get("id")) not in named
        ]
    # What a framework keeps for itself may repeat the calls.
    rest = replace(message, content=content, tool_calls=calls[::-1], native={}, metadata={})
    return [rest] if calls or rest.text.strip() else []
