"""Seeded conversations that look like real ones, in each framework's classes."""

import random
import uuid

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock

ENGLISH = (
    "the order was shipped on monday and should arrive within three working days please check "
    'your invoice account address refund "express" delivery payment card I we you can will not '
    "have about thanks sorry problem tracking number warehouse customer support replacement\n"
)
OTHER = " größe café naïve заказ доставка 注文 配送 返金 订单 🙂 señor déjà"


class Samples:
    """Of ten turns, about two call a tool, two have non-ASCII text, and one reply in 20 is long."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self._prose = [
            " ".join(self.random.choices(words.split(" "), k=20_000))
            for words in (ENGLISH, ENGLISH + OTHER)
        ]

    def id(self):
        return str(uuid.UUID(int=self.random.getrandbits(128)))

    def text(self, length):
        prose = self._prose[self.random.random() < 0.2]
        start = self.random.randrange(len(prose) - length)
        return prose[start : start + length]

    def records(self, count):
        """Exactly `count` of (role, text, tool call or its id), in whole turns."""
        found, size = [], self.random.randint
        while len(found) < count:
            found.append(("user", self.text(size(30, 300)), None))
            if count - len(found) >= 3 and self.random.random() < 0.2:
                arguments = {"order": size(1, 99_999), "note": self.text(40)}
                call = {"name": "look_up", "args": arguments, "id": f"call_{self.id()[:23]}"}
                found += [("assistant", "", call), ("tool", self.text(size(80, 600)), call["id"])]
            is_long = self.random.random() < 0.05
            found.append(
                ("assistant", self.text(size(3000, 6000) if is_long else size(100, 1000)), None)
            )
        return found[:count]

    def _usage(self):
        given, made = self.random.randint(50, 4000), self.random.randint(10, 500)
        return {"input_tokens": given, "output_tokens": made, "total_tokens": given + made}

    def langchain(self, count):
        messages = []
        for role, text, call in self.records(count):
            if role == "user":
                messages.append(HumanMessage(text, id=self.id()))
            elif role == "tool":
                messages.append(ToolMessage(text, tool_call_id=call, name="look_up", id=self.id()))
            else:
                about = {
                    "model_name": "gpt-4o-mini",
                    "model_provider": "openai",
                    "finish_reason": "tool_calls" if call else "stop",
                    "system_fingerprint": f"fp_{self.id()[:8]}",
                }
                messages.append(
                    AIMessage(
                        text,
                        id=self.id(),
                        tool_calls=[call] if call else [],
                        response_metadata=about,
                        usage_metadata=self._usage(),
                    )
                )
        return messages

    def llamaindex(self, count):
        messages = []
        for role, text, call in self.records(count):
            blocks, extras = [TextBlock(text=text)], {}
            if role == "tool":
                extras = {"tool_call_id": call}
            elif call:
                fields = {"tool_name": call["name"], "tool_kwargs": call["args"]}
                blocks = [ToolCallBlock(tool_call_id=call["id"], **fields)]
            elif role == "assistant":
                extras = {"usage": self._usage()}
            messages.append(ChatMessage(role=role, blocks=blocks, additional_kwargs=extras))
        return messages
