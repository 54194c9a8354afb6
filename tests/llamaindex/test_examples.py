import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(store, url, tmp_path):
    def run(name, *arguments):
        command = [sys.executable, EXAMPLES / f"llamaindex_{name}.py", *arguments]
        env = os.environ | {"CHATKEEP_URL": url}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_the_chat_engine_remembers_in_a_new_process(run):
    assert "Nice to meet you" in run("chat", "My name is Ann")
    assert "Earlier you said: My name is Ann" in run("chat", "What did I say?")


def test_a_refund_is_approved_in_a_new_process(run, store):
    assert "paying" not in run("support_agent", "say", "ann", "Please refund order 7")
    assert store.pending_approvals("bob") == []
    approval_id = run("support_agent", "inbox").split()[0]
    approved = run("support_agent", "approve", "ann", approval_id)
    assert approved == "[paying ann for order 7]\nOrder 7 is refunded.\n"
    roles = [message.role for message in store.conversation("support:ann", "ann").messages()]
    assert roles == ["user", "assistant", "function", "assistant"]
    assert store.pending_approvals(all_users=True) == []
