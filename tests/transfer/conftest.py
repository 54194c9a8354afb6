import pytest

from chatkeep import Store
from tests.conftest import CITUS


@pytest.fixture
def other(url):
    """A second, empty store."""
    with Store(url, table_name="other") as store:
        store.migrate(distributed=CITUS)
        yield store
