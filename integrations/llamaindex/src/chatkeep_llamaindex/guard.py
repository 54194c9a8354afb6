"""A tool that waits for a decision, and then acts at most once."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, NoReturn

from llama_index.core.tools import BaseTool, FunctionTool, ToolOutput, adapt_to_async_tool
from llama_index.core.workflow import Context, Event
from pydantic import Field
from workflows.runtime.types.results import WaitingForEvent

from chatkeep import Conversation, InvalidInput, ToolCall, Unavailable

# Set in the `Context` of a run that someone will pause. Any other would wait for ever.
WATCHED: Final = "chatkeep_watched"
_CONTEXT: Final = "__chatkeep_context"


@dataclass
class Verdict:
    """The decisions on one approval, which the waiting tools take one each."""

    chat: Conversation
    approval_id: str
    waiting: list[tuple[ToolCall, Mapping[str, Any]]]
    # The outcomes of calls that ended in a run that then died.
    ended: dict[str, str]
    unfinished: int

    def take(self, name: str, arguments: dict[str, Any]) -> tuple[ToolCall, Mapping[str, Any]]:
        # LlamaIndex does not tell a tool the id of its call.
        for index, (call, _) in enumerate(self.waiting):
            if (call.name, call.arguments) == (name, arguments):
                return self.waiting.pop(index)
        raise InvalidInput(f"this call of {name} is not one that was decided on, so it did not run")

    async def finish(self, call: ToolCall, outcome: str) -> None:
        self.unfinished -= 1
        # The tool's own result or error matters more than the note of it.
        with suppress(Unavailable):
            await self.chat.afinish_call(call.id or "", outcome, self.approval_id)
            if not self.unfinished:
                await self.chat.awithdraw_approvals([self.approval_id])


class Asked(Event):
    tool_name: str
    arguments: dict[str, Any]


class Decided(Event):
    verdict: Any = Field(exclude=True)


class GuardedTool(FunctionTool):
    """A `FunctionTool`, since agents pass their `Context` to no other kind."""

    def __init__(self, tool: BaseTool) -> None:
        super().__init__(self._refuse, tool.metadata)
        self.requires_context, self.ctx_param_name = True, _CONTEXT
        self._tool = adapt_to_async_tool(tool)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidInput(
            f"{self.metadata.name} needs approval, so it did not run; "
            "run its agent with chatkeep_llamaindex.run_or_pause"
        )

    def call(self, *args: Any, **kwargs: Any) -> ToolOutput:
        self._refuse()

    async def acall(self, *args: Any, **arguments: Any) -> ToolOutput:
        name, ctx = self.metadata.get_name(), arguments.pop(_CONTEXT, None)
        if not isinstance(ctx, Context) or not await ctx.store.get(WATCHED, default=False):
            self._refuse()
        # A resumed step starts again from the top, so nothing may act before this line.
        asked = Asked(tool_name=name, arguments=arguments)
        verdict: Verdict = (await ctx.wait_for_event(Decided, asked, timeout=None)).verdict
        call, decision = verdict.take(name, arguments)

        def answer(text: str) -> ToolOutput:
            return ToolOutput(name, text, raw_input=arguments, is_error=True)

        if outcome := verdict.ended.get(call.id or ""):
            return answer(f"This call has ended ({outcome}), but its result was lost.")
        if decision["type"] == "reject":
            await verdict.finish(call, "rejected")
            return answer(f"The reviewer rejected this call. {decision.get('message', '')}".strip())
        if context_name := getattr(self._tool, "ctx_param_name", None):
            arguments = arguments | {context_name: ctx}
        await verdict.chat.astart_call(call, verdict.approval_id)
        try:
            output = await self._tool.acall(**arguments)
        except WaitingForEvent:
            await verdict.finish(call, "failed")
            raise InvalidInput(f"{name} needs approval, so it cannot wait for events") from None
        except Exception:
            await verdict.finish(call, "failed")
            raise
        await verdict.finish(call, "failed" if output.is_error else "done")
        return output


def needs_approval(tool: BaseTool | Callable[..., Any]) -> FunctionTool:
    """The tool or function, made to pause its agent until someone approves the call."""
    return GuardedTool(tool if isinstance(tool, BaseTool) else FunctionTool.from_defaults(tool))
