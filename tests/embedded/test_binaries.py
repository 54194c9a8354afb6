"""Where the server's programs come from."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest

from chatkeep._embedded.binaries import EXTRA_PACKAGE, find_binaries
from tests.support.postgres import query

EXTRA = importlib.util.find_spec(EXTRA_PACKAGE)
with_extra = pytest.mark.skipif(not EXTRA, reason="the embedded extra is not installed")


def major(server):
    return int(query(server.conninfo, "SHOW server_version_num")[0][0]) // 10_000


def test_the_machines_postgres_comes_before_the_extra():
    if not shutil.which("initdb"):
        pytest.skip("no PostgreSQL on PATH")
    assert not find_binaries().from_extra


def test_with_no_postgres_the_error_names_the_extra(open_server, no_machine_postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, EXTRA_PACKAGE, None)
    with pytest.raises(ImportError, match=r"chatkeep\[embedded\]"):
        open_server()


@with_extra
def test_data_made_by_the_extra_stays_with_it(open_server, no_machine_postgres, monkeypatch):
    server = open_server()
    assert major(server) == 16
    assert EXTRA_PACKAGE not in sys.modules
    server.close()
    monkeypatch.undo()
    assert major(open_server()) == 16


@with_extra
def test_the_extra_runs_from_a_private_folder(
    open_server, no_machine_postgres, tmp_path, monkeypatch
):
    site = tmp_path / "my venv"
    site.mkdir(mode=0o700)
    for part in Path(EXTRA.origin).parents[1].glob(f"{EXTRA_PACKAGE}*"):
        shutil.copytree(part, site / part.name, ignore=shutil.ignore_patterns("pginstall?*"))
    monkeypatch.syspath_prepend(site)
    assert find_binaries().folder.is_relative_to(site)
    server = open_server()
    query(server.conninfo, "DO 'BEGIN END'")  # loads a library
    assert major(server) == 16
    assert os.stat(site).st_mode & 0o777 == 0o700
