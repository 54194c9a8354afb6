"""An approved tool runs once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from chatkeep import AlreadyClaimed, InvalidInput, Message, NotOwner, StaleApproval
from chatkeep_langchain import ApprovalMiddleware, ChatkeepSaver, aresume, claim_resume, resume
from tests.langchain.scripted import Scripted, agent_on, obey, say, texts, thread
from tests.support.provider import Reply, ToolCall

CONFIG = thread(user_id="u")
APPROVE = {"type": "approve"}


class Death(BaseException):
    """Ends a run as a killed worker would: nothing more is recorded of its call."""


class Desk:
    """An agent that can refund, built anew for each call as a new process would build it."""

    def __init__(self, store, mode, is_async):
        self.store, self.mode, self.is_async = store, mode, is_async
        self.chat = store.conversation("t")
        self.refunded, self.model, self.rule = [], Scripted(), True
        self.before_refund = lambda: None

    def parts(self):
        @tool
        def refund(order: int) -> str:
            """Refund an order."""
            self.before_refund()
            self.refunded.append(order)
            return f"refunded {order}"

        return [refund], [
            ApprovalMiddleware(self.store, {"refund": self.rule}, interrupt_mode=self.mode)
        ]

    def agent(self):
        tools, middleware = self.parts()
        return agent_on(self.store, self.model, tools, middleware=middleware)

    def invoke(self, given, **options):
        if self.is_async:
            return asyncio.run(self.agent().ainvoke(given, CONFIG, **options))
        return self.agent().invoke(given, CONFIG, **options)

    def ask(self, text="refund:7"):
        self.invoke(say(text))
        return self.store.pending_approvals("u")[0]

    def resume(self, approval, decision=APPROVE, config=CONFIG):
        args = self.store, self.agent(), config, approval.id, decision
        return asyncio.run(aresume(*args)) if self.is_async else resume(*args)

    def command(self, decision=APPROVE):
        return Command(resume={"decisions": [decision]} if self.mode == "batched" else decision)

    def outcomes(self):
        return [claim.outcome for claim in self.chat.claims()]


@pytest.fixture(params=["batched", "per_call"])
def desk(request, store, call):
    return Desk(store, request.param, call.is_async)


def race(*attempts):
    together = threading.Barrier(len(attempts))

    def run(attempt):
        together.wait(10)
        try:
            return attempt()
        except (AlreadyClaimed, StaleApproval) as error:
            return error

    with ThreadPoolExecutor(len(attempts)) as pool:
        return list(pool.map(run, attempts))


def test_a_pause_is_in_the_inbox_until_it_is_answered(store, desk):
    approval = desk.ask()
    assert (approval.conversation_id, approval.user_id) == ("t", "u")
    assert [(call.name, call.arguments) for call in approval.calls] == [("refund", {"order": 7})]
    assert (desk.refunded, store.pending_approvals("someone else")) == ([], [])

    state = desk.resume(approval)

    assert texts(state["messages"]) == ["refund:7", "", "refunded 7", "result: refunded 7"]
    assert texts(desk.chat.messages(include_compacted=True)) == texts(state["messages"])
    assert (desk.refunded, desk.outcomes(), store.pending_approvals("u")) == ([7], ["done"], [])


@pytest.mark.parametrize(
    ("decision", "refunded", "outcome"),
    [
        ({"type": "edit", "edited_action": {"name": "refund", "args": {"order": 8}}}, [8], "done"),
        ({"type": "reject", "message": "No"}, [], "rejected"),
        ({"type": "respond", "message": "Done by hand"}, [], "answered"),
    ],
    ids=["edit", "reject", "respond"],
)
def test_the_other_decisions(desk, decision, refunded, outcome):
    state = desk.resume(desk.ask(), [decision])
    assert (desk.refunded, desk.outcomes()) == (refunded, [outcome])
    assert state["messages"][-1].text.startswith("result:")


def test_of_two_workers_that_resume_one_wins_and_one_is_told(desk):
    approval = desk.ask()
    results = race(lambda: desk.resume(approval), lambda: desk.resume(approval))

    assert sorted(isinstance(result, Exception) for result in results) == [False, True]
    assert desk.refunded == [7]
    assert texts(desk.chat.messages())[-1] == "result: refunded 7"


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_bare_command_also_runs_the_tool_once(desk, durability):
    desk.ask()
    errors = []

    def second_worker():
        with pytest.raises(AlreadyClaimed) as caught:
            desk.invoke(desk.command(), durability=durability)
        errors.append(caught.value)

    desk.before_refund = second_worker
    desk.invoke(desk.command(), durability=durability)

    assert (desk.refunded, len(errors)) == ([7], 1)
    assert texts(desk.chat.messages())[-1] == "result: refunded 7"


@pytest.mark.parametrize("decision", [APPROVE, {"type": "reject"}], ids=["approve", "reject"])
def test_a_slow_loser_does_not_overwrite_the_winners_state(store, desk, decision):
    desk.ask()
    loser = desk.agent()
    stale = loser.checkpointer.get_tuple(CONFIG)
    won = desk.invoke(desk.command())

    loser.checkpointer.get_tuple = lambda config: stale  # it read before the winner wrote
    with pytest.raises(AlreadyClaimed):
        loser.invoke(desk.command(decision), CONFIG)

    assert desk.agent().get_state(CONFIG).values["messages"] == won["messages"]
    assert texts(desk.chat.messages(include_compacted=True)) == texts(won["messages"])
    assert (desk.refunded, store.pending_approvals("u")) == ([7], [])


def test_an_answer_sent_again_does_not_approve_the_next_call(store, desk):
    def refund_twice(messages):
        # The same call id both times, as some local models give.
        return AIMessage(
            "", tool_calls=[{"name": "refund", "args": {"order": len(messages)}, "id": "0"}]
        )

    desk.model = Scripted(script=refund_twice)
    first = desk.ask()
    desk.resume(first)
    with pytest.raises(StaleApproval):
        desk.resume(first)
    assert desk.refunded == [1]

    desk.resume(*store.pending_approvals("u"))
    assert desk.refunded == [1, 3]


@pytest.mark.parametrize(
    "decision",
    [
        "yes",
        [],
        [APPROVE, APPROVE],
        {"type": "aprove"},
        {"type": "respond", "message": "not allowed here"},
        {"type": "reject", "message": 7},
        {"type": "edit"},
        {"type": "edit", "edited_action": {"name": "wire", "args": {}}},
        {"type": "edit", "edited_action": {"name": "refund", "args": {"order": "all"}}},
    ],
)
def test_a_malformed_answer_changes_nothing(store, decision):
    desk = Desk(store, "batched", False)
    desk.rule = {"allowed_decisions": ["approve", "edit", "reject"]}
    approval = desk.ask()
    with pytest.raises(InvalidInput):
        desk.resume(approval, decision)

    assert (desk.outcomes(), store.pending_approvals("u")) == ([], [approval])
    desk.resume(approval)
    assert desk.refunded == [7]


def test_only_the_owner_can_answer(desk):
    with pytest.raises(NotOwner):
        desk.resume(desk.ask(), config=thread(user_id="someone else"))
    assert (desk.refunded, desk.outcomes()) == ([], [])


@pytest.mark.parametrize("mode", ["batched", "per_call"])
def test_a_call_whose_worker_died_runs_again_only_once_released(store, mode):
    def die():
        raise Death

    desk = Desk(store, mode, False)
    approval, desk.before_refund = desk.ask(), die
    with pytest.raises(Death):
        desk.resume(approval)
    desk.before_refund = lambda: None
    store.prune_checkpoints()

    assert [(claim.started, claim.outcome) for claim in desk.chat.claims()] == [(True, None)]
    with pytest.raises(AlreadyClaimed):
        desk.invoke(desk.command())
    assert desk.refunded == []

    assert desk.chat.release_claim(approval.calls[0].id)
    desk.invoke(None)
    for again in store.pending_approvals("u"):
        desk.resume(again)
    assert (desk.refunded, desk.outcomes()) == ([7], ["done"])


def test_a_worker_that_dies_before_it_runs_the_agent_can_be_replaced(store, desk):
    approval = desk.ask()
    claim_resume(store, desk.agent(), CONFIG, approval.id, APPROVE)
    assert (desk.outcomes(), store.pending_approvals("u")) == ([None], [])

    desk.chat.release_claim(approval.calls[0].id)
    desk.invoke(None)
    desk.resume(*store.pending_approvals("u"))
    assert desk.refunded == [7]


def test_parallel_calls_and_a_rule_that_lets_some_through(store, desk):
    desk.rule = {
        "allowed_decisions": ["approve"],
        "when": lambda r: r.tool_call["args"]["order"] > 1,
    }
    desk.ask("refund:1 refund:2 refund:3")
    inbox = store.pending_approvals("u")
    assert sorted(call.arguments["order"] for a in inbox for call in a.calls) == [2, 3]

    for approval in inbox:
        state = desk.resume(approval, [APPROVE] * len(approval.calls))
    assert (sorted(desk.refunded), desk.outcomes()) == ([1, 2, 3], ["done"] * 3)
    assert "__interrupt__" not in state and store.pending_approvals("u") == []


def test_a_user_who_writes_during_a_pause_abandons_it(store, desk, provider):
    desk.model = provider.chat_openai()
    provider.queue(Reply("", [ToolCall("refund", {"order": 7})]), "Fine", "Bye")
    approval = desk.ask()
    for text in ("Never mind", "Thanks"):
        state = desk.invoke(say(text))

    assert texts(state["messages"]) == ["refund:7", "", "Never mind", "Fine", "Thanks", "Bye"]
    assert (provider.rejections, store.pending_approvals("u")) == ([], [])
    with pytest.raises(StaleApproval):
        desk.resume(approval)


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_message_added_through_the_core_during_a_pause_does_not_break_it(desk, role):
    approval = desk.ask()
    desk.chat.add(Message(role, "meanwhile"))
    state = desk.resume(approval)

    expected = ["refund:7", "meanwhile", "", "refunded 7", "result: refunded 7"]
    assert texts(state["messages"]) == texts(desk.chat.messages()) == expected


def test_an_agent_inside_a_graph(store, desk):
    def nested():
        tools, middleware = desk.parts()
        inner = create_agent(Scripted(script=obey), tools, middleware=middleware)
        graph = StateGraph(MessagesState).add_node("desk", inner).add_edge(START, "desk")
        return graph.compile(ChatkeepSaver(store))

    desk.agent = nested
    state = desk.resume(desk.ask())
    assert desk.refunded == [7]
    assert texts(desk.chat.messages(include_compacted=True)) == texts(state["messages"])


def test_an_approved_tool_may_pause_by_itself(store):
    desk = Desk(store, "batched", False)
    desk.before_refund = lambda: interrupt("Which card?")
    desk.resume(desk.ask())
    desk.invoke(Command(resume="The first"))
    assert (desk.refunded, desk.outcomes()) == ([7], ["done"])
