"""Agent checkpoints in no framework's terms: what a checkpointer is built on.

A checkpoint is opaque bytes that refer to messages by their position in the transcript. So each
message is stored once, and erasing its row takes it out of every checkpoint.
"""

from chatkeep._db.spans import pack, unpack
from chatkeep.agents.drafting import Drafting
from chatkeep.agents.ledger import Ledger, Ledgers, fingerprint
from chatkeep.agents.load import LATEST, load
from chatkeep.agents.records import Draft, Loaded, State, Write
from chatkeep.agents.save import save

__all__ = [
    "LATEST",
    "Draft",
    "Drafting",
    "Ledger",
    "Ledgers",
    "Loaded",
    "State",
    "Write",
    "fingerprint",
    "load",
    "pack",
    "save",
    "unpack",
]
