"""Answering one named approval."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from chatkeep import InvalidInput, StaleApproval, Store, ToolCall
from chatkeep.plans import Plan, either, plan, twins
from chatkeep_langchain.approval import HOLDER
from chatkeep_langchain.threads import conversation_of

Agent: TypeAlias = Pregel[Any, Any, Any, Any]
Decisions: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def _claim_resume(
    store: Store, agent: Agent, config: RunnableConfig, approval_id: str, decisions: Decisions
) -> Plan[tuple[Command[Any], RunnableConfig]]:
    """Check the decisions and claim the approval. Returns the input and config to stream with."""
    chat = conversation_of(store, config)
    pending = {approval.id: approval for approval in (yield from plan(chat.approvals))}
    state = yield from either(agent.get_state, agent.aget_state, config)
    if approval_id not in pending or all(pause.id != approval_id for pause in state.interrupts):
        raise StaleApproval(
            f"the agent is not waiting on approval {approval_id!r}, which may have been answered "
            "already; nothing was changed"
        )
    approval = pending[approval_id]
    given = list(decisions) if isinstance(decisions, list | tuple) else [decisions]
    if len(given) != len(approval.calls):
        raise InvalidInput(f"{len(approval.calls)} calls wait for a decision, not {len(given)}")
    batched = approval.state["batched"]
    tools = getattr(getattr(agent.nodes.get("tools"), "bound", None), "tools_by_name", {})
    for call, allowed, decision in zip(
        approval.calls, approval.state["allowed"], given, strict=True
    ):
        _check(call, allowed, decision, tools, may_rename=batched)
    holder = yield from plan(chat.claim_approval, approval)
    answer = {"decisions": given} if batched else given[0]
    claimed: RunnableConfig = {**config, "configurable": {**config["configurable"], HOLDER: holder}}
    return Command(resume={approval_id: answer}), claimed


def _resume(
    store: Store,
    agent: Agent,
    config: RunnableConfig,
    approval_id: str,
    decisions: Decisions,
    **options: Any,
) -> Plan[Any]:
    """Answer an approval, with a decision for each of its calls, and run the agent on.

    A stale or malformed answer changes nothing. `options` go to the agent's `invoke`.
    """
    command, claimed = yield from _claim_resume(store, agent, config, approval_id, decisions)
    invoke, ainvoke = partial(agent.invoke, **options), partial(agent.ainvoke, **options)
    return (yield from either(invoke, ainvoke, command, claimed))


claim_resume, aclaim_resume = twins(_claim_resume)
resume, aresume = twins(_resume)


def _check(
    call: ToolCall, allowed: list[str], decision: Any, tools: dict[str, BaseTool], may_rename: bool
) -> None:
    kind = decision.get("type") if isinstance(decision, dict) else None
    if kind not in allowed:
        raise InvalidInput(f"the decision on {call.name!r} must be a dict with a type in {allowed}")
    if not isinstance(decision.get("message", None if kind == "respond" else ""), str):
        raise InvalidInput(f"the 'message' of a {kind} decision must be text")
    if kind != "edit":
        return
    action = decision.get("edited_action")
    if not isinstance(action, dict) or not isinstance(action.get("args"), dict):
        raise InvalidInput("an edit needs 'edited_action': {'name': ..., 'args': {...}}")
    names = [call.name, *(tools if may_rename else ())]
    if action.get("name") not in names:
        raise InvalidInput(f"an edit of {call.name!r} must name one of {sorted(set(names))}")
    schema = getattr(tools.get(action["name"]), "tool_call_schema", None)
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            schema.model_validate(action["args"])
        except ValidationError as error:
            faults = "; ".join(f"{fault['loc']}: {fault['msg']}" for fault in error.errors())
            raise InvalidInput(f"the edited arguments do not fit the tool: {faults}") from None
