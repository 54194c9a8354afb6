"""The recall tool searches for the user that the app names."""

import pytest
from langchain_core.messages import AIMessage

from chatkeep import Message
from chatkeep_langchain import recall_tool
from tests.langchain.scripted import Scripted, agent_on, say, thread


def search_for_lamp(messages):
    if messages[-1].type == "tool":
        return messages[-1].text
    arguments = {"query": "LAMP", "user_id": "u2", "config": {"configurable": {"user_id": "u2"}}}
    return AIMessage("", tool_calls=[{"name": "recall", "args": arguments, "id": "c1"}])


@pytest.mark.parametrize(
    ("options", "config", "found"),
    [
        ({}, thread(user_id="u1"), {"red", "blue"}),
        ({"user_id": "u1"}, thread(), {"red", "blue"}),
        ({"conversation_id": "red"}, thread(user_id="u1"), {"red"}),
        ({"conversation_id": "green"}, thread(user_id="u1"), set()),
        ({}, thread("white", user_id=None), {"white"}),
    ],
)
def test_the_model_chooses_only_the_words(store, call, options, config, found):
    owners = {"red": "u1", "blue": "u1", "green": "u2", "white": None, "black": None}
    for colour, user in owners.items():
        store.conversation(colour, user).add(Message("user", f"the {colour} lamp"))
    recall = recall_tool(store, **options)
    agent = agent_on(store, Scripted(script=search_for_lamp), [recall])

    answer = call(agent.invoke, say("Which one?"), config)["messages"][-1].text

    assert list(recall.args) == ["query"]
    assert {colour for colour in owners if f"{colour} lamp" in answer} == found
