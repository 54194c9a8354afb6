import asyncio

import pytest


@pytest.fixture(params=["sync", "async"])
def call(request):
    """`call(agent.invoke, ...)` runs that method, or its a-prefixed twin."""

    def call(method, *args, **kwargs):
        if request.param == "sync":
            return method(*args, **kwargs)
        twin = getattr(method.__self__, f"a{method.__name__}")
        return asyncio.run(twin(*args, **kwargs))

    call.is_async = request.param == "async"
    return call


@pytest.fixture
def stored_anywhere(sql):
    """The tables that hold a piece of text, in a text column or a binary one."""

    def tables_with(text):
        tables = sql(
            "SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema()"
        )
        return sorted(
            table
            for (table,) in tables
            if any(text in str(row) for row in sql(f'SELECT * FROM "{table}"'))
        )

    return tables_with
