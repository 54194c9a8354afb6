"""A LangChain chain whose history is in PostgreSQL. Each run is one turn.

export CHATKEEP_URL=postgresql://localhost/app
python examples/langchain_chain.py "My order number is 8841."
python examples/langchain_chain.py "Where is it?"
"""

import os
import sys

from langchain_core.messages import AIMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables.history import RunnableWithMessageHistory

from chatkeep import Store, Trim
from chatkeep_langchain import ChatkeepHistory


def scripted_model(prompt):
    """Put any chat model in its place."""
    said = [message.text for message in prompt.to_messages() if message.type == "human"]
    return AIMessage(f"So far you have said: {' '.join(said)}")


prompt = ChatPromptTemplate(
    [("system", "Be brief."), ("placeholder", "{history}"), ("human", "{text}")]
)

with Store(os.environ["CHATKEEP_URL"]) as store:
    chain = RunnableWithMessageHistory(
        prompt | scripted_model,
        input_messages_key="text",
        history_messages_key="history",
        **ChatkeepHistory.per_user(store, overflow=Trim()),
    )
    config = {"configurable": {"session_id": "ticket:8841", "user_id": "u-17"}}
    print(chain.invoke({"text": sys.argv[1]}, config).text)
