"""AI chat memory on PostgreSQL."""

from chatkeep._checks import UNSET, Id, Unset, UserId
from chatkeep._transfer.reports import Finding, Problem, Report
from chatkeep.conversation import Conversation
from chatkeep.errors import (
    AlreadyClaimed,
    ChatkeepError,
    CorruptMessage,
    DatabaseError,
    InvalidInput,
    NotOwner,
    SchemaError,
    StaleApproval,
    Unavailable,
)
from chatkeep.message import Message, ToolCall
from chatkeep.overflow import Backlog, Compaction, OverflowHandler, Summarize, Trim
from chatkeep.parts import Part
from chatkeep.records import (
    Approval,
    Claim,
    Compacted,
    ConversationInfo,
    ConversationPage,
    Erased,
    Page,
    Revision,
    SearchHit,
)
from chatkeep.store import Store
from chatkeep.turns import estimate_tokens

__all__ = [
    "UNSET",
    "AlreadyClaimed",
    "Approval",
    "Backlog",
    "ChatkeepError",
    "Claim",
    "Compacted",
    "Compaction",
    "Conversation",
    "ConversationInfo",
    "ConversationPage",
    "CorruptMessage",
    "DatabaseError",
    "Erased",
    "Finding",
    "Id",
    "InvalidInput",
    "Message",
    "NotOwner",
    "OverflowHandler",
    "Page",
    "Part",
    "Problem",
    "Report",
    "Revision",
    "SchemaError",
    "SearchHit",
    "StaleApproval",
    "Store",
    "Summarize",
    "ToolCall",
    "Trim",
    "Unavailable",
    "Unset",
    "UserId",
    "estimate_tokens",
]
