"""These tests need a Citus coordinator with workers; docs/production.md says how to run them."""

import os

if not os.environ.get("CHATKEEP_TEST_CITUS"):
    collect_ignore_glob = ["test_*.py"]
