"""A chat engine that remembers across processes. It needs no API key.

    python examples/llamaindex_chat.py "My name is Ann"
    python examples/llamaindex_chat.py "What did I say?"

It uses the database in CHATKEEP_URL.
"""

import os
import sys

from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM

from chatkeep import Store, Trim
from chatkeep_llamaindex import ChatkeepMemory


def scripted_reply(messages, **_):
    earlier = [message.content for message in messages[:-1] if message.role == "user"]
    text = f"Earlier you said: {'; '.join(earlier)}" if earlier else "Nice to meet you."
    return ChatMessage(text, role="assistant")


def main():
    llm = MockFunctionCallingLLM(response_generator=scripted_reply)  # or any real LLM
    with Store(os.environ["CHATKEEP_URL"]) as store:
        memory = ChatkeepMemory.from_store(store, "llamaindex-chat", user_id="ann", overflow=Trim())
        engine = SimpleChatEngine.from_defaults(llm=llm, memory=memory)
        print(engine.chat(" ".join(sys.argv[1:]) or "Hello"))


if __name__ == "__main__":
    main()
