"""The chat store of LlamaIndex's memory buffers."""

from typing import TYPE_CHECKING

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.storage.chat_store.base import BaseChatStore
from llama_index.core.storage.chat_store.loading import RECOGNIZED_CHAT_STORES

from chatkeep import Id
from chatkeep.plans import Plan, plan, twins
from chatkeep_llamaindex.messages import from_core
from chatkeep_llamaindex.scope import Scope


class ChatkeepChatStore(Scope, BaseChatStore):
    """Each key is a conversation's id. Every method is atomic."""

    if TYPE_CHECKING:  # or a checker would derive a keyword-only signature from the fields
        __init__ = Scope.__init__

    @classmethod
    def class_name(cls) -> str:
        return "ChatkeepChatStore"

    def _add_message(self, key: Id, message: ChatMessage) -> Plan[None]:
        return self._add_messages(key, [message])

    def _delete_messages(self, key: Id) -> Plan[list[ChatMessage] | None]:
        """Erase the whole transcript, and return what was visible."""
        erased = yield from plan(self.conversation(key).clear, returning=True)
        return None if erased is None else list(map(from_core, erased))

    def _delete_last_message(self, key: Id) -> Plan[ChatMessage | None]:
        return self._delete_message(key, -1)

    get_messages, aget_messages = twins(Scope._get_messages)
    add_message, async_add_message = twins(_add_message)
    add_messages, aadd_messages = twins(Scope._add_messages)
    set_messages, aset_messages = twins(Scope._set_messages)
    delete_messages, adelete_messages = twins(_delete_messages)
    delete_message, adelete_message = twins(Scope._delete_message)
    delete_last_message, adelete_last_message = twins(_delete_last_message)
    get_keys, aget_keys = twins(Scope._get_keys)
    is_full, ais_full = twins(Scope._is_full)


# A buffer's `from_dict` restores only the chat stores that are listed here.
RECOGNIZED_CHAT_STORES[ChatkeepChatStore.class_name()] = ChatkeepChatStore
