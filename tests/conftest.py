"""Fixtures for every test. Each test gets an empty database on a real PostgreSQL.

CHATKEEP_TEST_URL names a server to use instead of starting one. With CHATKEEP_TEST_CITUS set,
that server is a Citus coordinator, and each test gets a schema rather than a database.
"""

import os

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Server, fresh_database, fresh_schema
from tests.support.provider import Provider
from tests.support.proxy import Proxy

CITUS = bool(os.environ.get("CHATKEEP_TEST_CITUS"))

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def server_url():
    if given := os.environ.get("CHATKEEP_TEST_URL"):
        yield given
    else:
        with Server(fsync="off") as server:
            yield server.url()


@pytest.fixture
def url(server_url):
    isolate = fresh_schema if CITUS else fresh_database
    with (
        psycopg.connect(server_url, autocommit=True) as admin,
        isolate(admin, server_url) as isolated_url,
    ):
        yield isolated_url


@pytest.fixture
def store(url):
    from chatkeep import Store

    with Store(url) as store:
        store.migrate(distributed=CITUS)
        yield store


@pytest.fixture
def sql(url):
    """`sql(query, *params)` gives a list of rows, which is empty for a statement without any."""
    with psycopg.connect(url, autocommit=True) as connection:

        def run(query, *params):
            cursor = connection.execute(query, params or None)
            return cursor.fetchall() if cursor.description else []

        yield run


@pytest.fixture
def own_server():
    """A server that the test may stop or kill."""
    with Server() as server:
        yield server


@pytest.fixture
def bouncer_url(url):
    with PgBouncer(url) as bouncer:
        yield bouncer.url


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
