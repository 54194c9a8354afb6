"""The names of a store's tables, and SQL with those names filled in."""

import re
from hashlib import blake2b
from typing import Final

from chatkeep.errors import InvalidInput

DEFAULT_TABLE: Final = "chat_messages"
# The tables that take their names from `table_name`, and hold rows by `message_key`.
DATA_SUFFIXES: Final = ("conversations", "states", "state_writes", "state_values", "claims")
_NAME: Final = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MAX_NAME: Final = 63
_MAX_TABLE_NAME: Final = 40


def _check_name(name: object, option: str, longest: int) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name) > longest:
        raise InvalidInput(
            f"{option} must be at most {longest} letters, digits and underscores, "
            f"not starting with a digit; got {name!r:.80}"
        )
    return name.lower()


class Tables:
    def __init__(
        self,
        table_name: str = DEFAULT_TABLE,
        checkpoint_table_name: str | None = None,
        schema: str | None = None,
    ) -> None:
        self.schema = None if schema is None else _check_name(schema, "schema", _MAX_NAME)
        self.base = base = _check_name(table_name, "table_name", _MAX_TABLE_NAME)
        if checkpoint_table_name is None:
            pauses = "checkpoints" if base == DEFAULT_TABLE else f"{base}_checkpoints"
        else:
            pauses = _check_name(checkpoint_table_name, "checkpoint_table_name", _MAX_NAME)
        names = {"messages": base} | {s: f"{base}_{s}" for s in (*DATA_SUFFIXES, "migrations")}
        if pauses in names.values():
            raise InvalidInput(f"checkpoint_table_name {pauses!r} names another of the tables")
        prefix = f'"{self.schema}".' if self.schema else ""
        self.names = {key: f'{prefix}"{name}"' for key, name in {**names, "pauses": pauses}.items()}
        self._statements: dict[str, tuple[bytes, bytes]] = {}

    def render(self, template: str) -> str:
        """Fill in `{messages}` and the like, and `{base}`, the stem of index names."""
        known = {**self.names, "base": self.base}
        return re.sub(r"\{(\w+)\}", lambda found: known.get(found[1], found[0]), template)

    def statement(self, template: str) -> tuple[bytes, bytes]:
        """The SQL, and the name to prepare it under.

        The name is a hash of the SQL. Behind a pooler, clients share each other's prepared
        statements, which is harmless when one name always means one statement.
        """
        statement = self._statements.get(template)
        if statement is None:
            sql = self.render(template).encode()
            name = b"chatkeep_" + blake2b(sql, digest_size=12).hexdigest().encode()
            statement = self._statements[template] = sql, name
        return statement
