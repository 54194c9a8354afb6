"""A chatbot that remembers. Run it twice: the second run carries on where the first one stopped.

With no --model, a scripted one answers, so no API key is needed.
"""

import argparse

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from chatkeep import Store
from chatkeep_langchain import ChatkeepSaver


class ScriptedModel(BaseChatModel):
    """Answers from the history alone, which shows what was remembered."""

    @property
    def _llm_type(self):
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        first, *later = messages
        text = f"You began with: {first.text}" if later else "Noted."
        return ChatResult(generations=[ChatGeneration(message=AIMessage(text))])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=".demo", help="the folder of the private PostgreSQL")
parser.add_argument("--model", help="a real model, such as openai:gpt-4o-mini")
options = parser.parse_args()

with Store.embedded(options.data) as store:
    agent = create_agent(options.model or ScriptedModel(), checkpointer=ChatkeepSaver(store))
    chat = store.conversation("demo", user_id="u-17")

    remembered = len(chat.messages())
    print(f"{remembered} messages remembered from earlier runs.")
    question = "What did I tell you first?" if remembered else "My order number is 8841."
    agent.invoke(
        {"messages": [question]}, {"configurable": {"thread_id": "demo", "user_id": "u-17"}}
    )

    for message in chat.messages():
        print(f"{message.role:>9}: {message.text}")
