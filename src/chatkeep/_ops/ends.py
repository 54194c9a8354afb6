"""Reading the two ends of the visible list, however long it is."""

from typing import Final, NamedTuple

from chatkeep._db.rows import Rows
from chatkeep._ops.read import COLUMNS, SPAN, read_stamped
from chatkeep.message import Message

# $2 rows from the front and $3 from the back.
ENDS: Final = f"""
    SELECT {COLUMNS}, m.from_back FROM {{conversations}} c LEFT JOIN LATERAL (
        (SELECT m.*, false AS from_back
         FROM unnest(c.visible) AS span,
            LATERAL ({SPAN} ORDER BY position, id LIMIT $2) m
         LIMIT $2)
        UNION ALL
        (SELECT m.*, true
         FROM (SELECT * FROM unnest(c.visible) WITH ORDINALITY AS spans (span, place)
               ORDER BY place DESC) spans,
            LATERAL ({SPAN} ORDER BY position DESC, id DESC LIMIT $3) m
         LIMIT $3)
    ) m ON true
    WHERE c.message_key = $1
"""


class Ends(NamedTuple):
    front: list[Message]
    back: list[Message]


def read_ends(rows: Rows) -> Ends:
    ends = Ends([], [])
    for message, from_back in zip(read_stamped(rows), rows.column(5), strict=False):
        ends[from_back].append(message)
    ends.back.reverse()
    return ends
