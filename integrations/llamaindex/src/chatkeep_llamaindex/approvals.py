"""Running an agent until it needs approval, and resuming it in any process."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Final, TypeAlias

from llama_index.core.agent.workflow import (
    AgentOutput,
    AgentWorkflow,
    BaseWorkflowAgent,
    ToolCallResult,
)
from llama_index.core.agent.workflow import ToolCall as CallStarted
from llama_index.core.async_utils import asyncio_run
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import BaseMemory
from llama_index.core.workflow import Context, Event
from workflows.events import InternalDispatchEvent, WorkflowIdleEvent
from workflows.handler import WorkflowHandler

from chatkeep import AlreadyClaimed, Approval, Conversation, InvalidInput, StaleApproval, ToolCall
from chatkeep_llamaindex.contexts import dump_context, load_context
from chatkeep_llamaindex.guard import WATCHED, Asked, Decided, GuardedTool, Verdict
from chatkeep_llamaindex.scope import Scope

Agent: TypeAlias = BaseWorkflowAgent | AgentWorkflow
Decisions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
OnEvent: TypeAlias = Callable[[Event], Any] | None

_DECISIONS: Final = ("approve", "reject")


async def arun_or_pause(
    agent: Agent,
    memory: BaseMemory,
    user_msg: str | ChatMessage,
    *,
    ctx: Context | None = None,
    on_event: OnEvent = None,
    **options: Any,
) -> AgentOutput | Approval:
    """The agent's answer, or the approval that it has been stored to wait for.

    `on_event`, sync or async, gets the run's events. `options` go to `agent.run`.
    """
    chat = _conversation_of(memory)
    ctx = ctx or Context(agent)
    if ctx.is_running:
        raise InvalidInput("this Context is running or paused; start the turn with another")
    await ctx.store.set(WATCHED, True)
    # A Context keeps the memory of its last run, which would win over this one.
    await ctx.store.set("memory", None)
    handler = agent.run(user_msg=user_msg, memory=memory, ctx=ctx, **options)
    return await _watch(handler, chat, on_event)


async def aresume(
    agent: Agent,
    memory: BaseMemory,
    approval_id: str,
    decisions: Decisions,
    *,
    on_event: OnEvent = None,
) -> AgentOutput | Approval:
    """Answer an approval, with a decision for each of its calls, and run the agent on.

    A decision is `{"type": "approve"}`, or `{"type": "reject"}` with an optional `"message"`.
    A stale or malformed answer changes nothing.
    """
    chat = _conversation_of(memory)
    approval = next((a for a in await chat.aapprovals() if a.id == approval_id), None)
    if approval is None:
        raise StaleApproval(
            f"approval {approval_id!r} is not pending, and may have been answered already; "
            "nothing was changed"
        )
    decided = _pair(approval.calls, decisions)
    await _check_guards(agent, approval.calls)
    ctx = load_context(agent, approval.state)
    verdict = await _claim(chat, approval, decided)
    handler = agent.run(ctx=ctx)
    # Only now, since starting a run serialises its Context. It is idle until the decision.
    await ctx.store.set("memory", memory)
    ctx.send_event(Decided(verdict=verdict))
    try:
        return await _watch(handler, chat, on_event)
    except Exception:
        # The tools have acted, and the next turn must know, though the model failed.
        scratchpad = await ctx.store.get("scratchpad", default=[])
        if scratchpad and scratchpad[-1].role == "tool":
            await memory.aput_messages(scratchpad)
        raise


def run_or_pause(
    agent: Agent, memory: BaseMemory, user_msg: str | ChatMessage, **options: Any
) -> AgentOutput | Approval:
    """`arun_or_pause` for sync callers."""
    result: AgentOutput | Approval = asyncio_run(arun_or_pause(agent, memory, user_msg, **options))
    return result


def resume(
    agent: Agent, memory: BaseMemory, approval_id: str, decisions: Decisions, **options: Any
) -> AgentOutput | Approval:
    """`aresume` for sync callers."""
    resumed = aresume(agent, memory, approval_id, decisions, **options)
    result: AgentOutput | Approval = asyncio_run(resumed)
    return result


def _conversation_of(memory: Any) -> Conversation:
    for store_name, key_name in (("sql_store", "session_id"), ("chat_store", "chat_store_key")):
        if isinstance(scope := getattr(memory, store_name, None), Scope):
            return scope.conversation(getattr(memory, key_name))
    raise InvalidInput("approvals need a memory on a chatkeep store, such as ChatkeepMemory")


def _pair(calls: list[ToolCall], decisions: Decisions) -> list[tuple[ToolCall, Mapping[str, Any]]]:
    given: list[Any] = list(decisions) if isinstance(decisions, list | tuple) else [decisions]
    if len(given) != len(calls):
        raise InvalidInput(f"give one decision for each of the {len(calls)} calls, in their order")
    for decision in given:
        if not (
            isinstance(decision, Mapping)
            and decision.get("type") in _DECISIONS
            and decision.keys() <= {"type", "message"}
            and isinstance(decision.get("message", ""), str)
        ):
            raise InvalidInput(
                "a decision is {'type': 'approve'} or {'type': 'reject', 'message': text}"
            )
    return list(zip(calls, given, strict=True))


async def _check_guards(agent: Agent, calls: list[ToolCall]) -> None:
    """A tool that has lost its guard would run whatever the decision."""
    members = agent.agents.values() if isinstance(agent, AgentWorkflow) else [agent]
    for call in calls:
        tools = [tool for member in members for tool in await member.get_tools(call.name)]
        named = [tool for tool in tools if tool.metadata.name == call.name]
        if not named or not all(isinstance(tool, GuardedTool) for tool in named):
            raise InvalidInput(f"resume with an agent whose {call.name!r} is in needs_approval")


async def _claim(
    chat: Conversation, approval: Approval, decided: list[tuple[ToolCall, Mapping[str, Any]]]
) -> Verdict:
    ended = {
        claim.call_id: claim.outcome
        for claim in await chat.aclaims()
        if claim.scope == approval.id and claim.outcome
    }
    open_calls = [call for call in approval.calls if call.id not in ended]
    if not open_calls:
        await chat.awithdraw_approvals([approval.id])
        raise AlreadyClaimed(f"another run has acted on approval {approval.id!r}; this one did not")
    await chat.aclaim_approval(replace(approval, calls=open_calls, scope=approval.id))
    # Claiming drops the only copy of the Context. It goes back until the calls have ended, so
    # that if this worker dies, releasing its claims allows another try.
    claimed = replace(approval, scope=f"{approval.id}:claimed", request={"status": "claimed"})
    await chat.arequest_approval(claimed)
    return Verdict(chat, approval.id, decided, ended, len(open_calls))


async def _watch(
    handler: WorkflowHandler, chat: Conversation, on_event: OnEvent
) -> AgentOutput | Approval:
    running: list[CallStarted] = []
    asked: list[Asked] = []
    try:
        async for event in handler.stream_events(expose_internal=True):
            if isinstance(event, Asked):
                asked.append(event)
            elif isinstance(event, CallStarted):
                running.append(event)
            elif isinstance(event, ToolCallResult):
                _take(running, event.tool_name, event.tool_kwargs)
            # Not before it is idle: a call still running beside these would be run again.
            elif isinstance(event, WorkflowIdleEvent) and asked:
                return await _pause(handler.ctx, chat, running, asked)
            if on_event and not isinstance(event, InternalDispatchEvent | Asked):
                handled = on_event(event)
                if inspect.isawaitable(handled):
                    await handled
        output: AgentOutput = await handler
        return output
    finally:
        await handler.cancel_run()
        await handler.ctx.store.set(WATCHED, False)


def _take(running: list[CallStarted], name: str, arguments: dict[str, Any]) -> str:
    """Remove the first such call from `running`, and return its id."""
    for index, call in enumerate(running):
        if (call.tool_name, call.tool_kwargs) == (name, arguments):
            return running.pop(index).tool_id
    return ""


async def _pause(
    ctx: Context, chat: Conversation, running: list[CallStarted], asked: list[Asked]
) -> Approval:
    calls: list[ToolCall] = []
    for number, ask in enumerate(asked):
        call_id = _take(running, ask.tool_name, ask.arguments)
        # Some providers give calls no id, or all the same one.
        if not call_id or any(call.id == call_id for call in calls):
            call_id += f"#{number}"
        calls.append(ToolCall(ask.tool_name, ask.arguments, call_id))
    approval_id = os.urandom(16).hex()
    approval = Approval(
        approval_id,
        calls,
        scope=approval_id,
        request={"status": "waiting"},
        state=dump_context(ctx),
        conversation_id=chat.id,
        user_id=chat.user_id if isinstance(chat.user_id, str) else None,
        requested_at=datetime.now(UTC),
    )
    await chat.arequest_approval(approval)
    return approval
