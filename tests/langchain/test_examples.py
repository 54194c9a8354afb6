"""The examples, each step in a process of its own."""

import os
import subprocess
import sys


def run(example, *args, url=""):
    command = [sys.executable, f"examples/{example}.py", *map(str, args)]
    environment = {**os.environ, "CHATKEEP_URL": url}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_the_quick_start_remembers_its_first_run(tmp_path):
    first, second = (run("quick_start", "--data", tmp_path / "data") for _ in range(2))
    assert first.stdout.startswith("0 messages remembered"), first.stderr
    assert second.stdout.startswith("2 messages remembered")
    assert second.stdout.endswith("You began with: My order number is 8841.\n")


def test_a_chain_picks_its_history_up_in_a_new_process(url):
    run("langchain_chain", "One.", url=url)
    assert run("langchain_chain", "Two.", url=url).stdout == "So far you have said: One. Two.\n"


def test_a_refund_is_approved_across_a_restart_and_paid_once(url):
    def desk(*args):
        return run("langchain_support_agent", *args, url=url)

    assert desk("say", "u1", "t1", "Refund 8841").stdout == "Waiting for approval.\n"
    thread_id, approval_id, *_ = desk("inbox", "u1").stdout.split()
    assert "does not belong" in desk("approve", "u2", thread_id, approval_id).stderr

    approved, again = (desk("approve", "u1", thread_id, approval_id) for _ in range(2))
    assert approved.stdout == "[paying back order 8841]\nOrder 8841 is refunded.\n"
    assert (again.stdout, again.returncode) == ("", 1)
