"""A support agent for many users, whose refunds wait for approval across a restart.

    python examples/llamaindex_support_agent.py say ann "Please refund order 7"
    python examples/llamaindex_support_agent.py inbox
    python examples/llamaindex_support_agent.py approve ann APPROVAL_ID    # or: reject

It uses the database in CHATKEEP_URL.
"""

import argparse
import asyncio
import os
import re
import uuid

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.llms.mock import MockFunctionCallingLLM

from chatkeep import Approval, ChatkeepError, Store, Trim
from chatkeep_llamaindex import ChatkeepMemory, aresume, arun_or_pause, needs_approval, recall_tool


def scripted_reply(messages, **_):
    last = messages[-1]
    if last.role == "tool":
        return ChatMessage(last.content, role="assistant")
    if order := re.search(r"refund order (\d+)", last.content.lower()):
        call = ToolCallBlock(
            tool_call_id=uuid.uuid4().hex, tool_name="refund", tool_kwargs={"order": int(order[1])}
        )
        return ChatMessage([call], role="assistant")
    return ChatMessage("Which order should I refund?", role="assistant")


def make_agent(store, user):
    def refund(order: int) -> str:
        """Pay an order back."""
        print(f"[paying {user} for order {order}]")
        return f"Order {order} is refunded."

    return FunctionAgent(
        tools=[needs_approval(refund), recall_tool(store, user_id=user)],
        llm=MockFunctionCallingLLM(response_generator=scripted_reply),  # or any real LLM
        system_prompt="You are a shop's support agent.",
    )


def describe(approval):
    calls = ", ".join(f"{call.name}({call.arguments})" for call in approval.calls)
    return f"{approval.id} for {approval.user_id} waits on {calls}"


async def handle(store, command, user, text):
    if command == "inbox":
        return "\n".join(map(describe, await store.apending_approvals(all_users=True)))
    agent = make_agent(store, user)
    memory = ChatkeepMemory.from_store(store, f"support:{user}", user_id=user, overflow=Trim())
    if command == "say":
        result = await arun_or_pause(agent, memory, text)
    else:
        result = await aresume(agent, memory, text, {"type": command})
    return describe(result) if isinstance(result, Approval) else result


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("command", choices=["say", "inbox", "approve", "reject"])
    parser.add_argument("user", nargs="?", default="")
    parser.add_argument("text", nargs="?", default="", help="a message, or an approval's id")
    arguments = parser.parse_args()
    try:
        with Store(os.environ["CHATKEEP_URL"]) as store:
            store.migrate()  # pauses need the checkpoint table
            print(asyncio.run(handle(store, **vars(arguments))))
    except ChatkeepError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
