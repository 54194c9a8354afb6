"""The rigs do what the other tests trust them to do."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from tests.support.postgres import query
from tests.support.processes import changed_url, process_table, wait_until
from tests.support.provider import Reply, ToolCall

INSERT = "INSERT INTO notes VALUES (%s)"
CALLS = [ToolCall("refund", {"order": 7}, "a"), ToolCall("notify", {"to": "Ann"}, "b")]


@pytest.fixture
def notes(sql):
    sql("CREATE TABLE notes (body text)")
    return lambda: [body for (body,) in sql("SELECT body FROM notes")]


def test_server_keeps_commits_through_kill_and_restart(own_server):
    query(own_server.url(), "CREATE TABLE kept AS SELECT 1")
    own_server.kill()
    with pytest.raises(psycopg.OperationalError):
        query(own_server.url(), "SELECT 1")
    own_server.start()
    own_server.restart()
    assert query(own_server.url(), "TABLE kept") == [(1,)]
    with pytest.raises(psycopg.OperationalError, match="password"):
        query(changed_url(own_server.url(), password="wrong"), "SELECT 1")


def test_server_does_not_outlive_a_killed_run():
    script = (
        "import os; from tests.support.postgres import Server\n"
        "server = Server(); print(server.folder, flush=True); os.kill(os.getpid(), 9)"
    )
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
    )
    folder = run.stdout.decode().strip()
    assert wait_until(lambda: not any(folder in command for _, _, command in process_table()))
    assert not Path(folder).exists()


def test_bouncer_shares_backends(notes, bouncer_url):
    clients = [psycopg.connect(bouncer_url, autocommit=True) for _ in range(5)]
    backends = {client.execute("SELECT pg_backend_pid()").fetchone() for client in clients}
    for client in clients:
        client.close()
    query(bouncer_url, INSERT, "pooled")
    assert len(backends) <= 2
    assert notes() == ["pooled"]


def test_proxy_counts_round_trips(proxy):
    query(proxy.url, "SELECT length(%s)", "x" * 1_000_000)
    query(proxy.url, "SELECT repeat('x', 1000000)")
    assert (proxy.round_trips, proxy.connections) == (2, 2)


@pytest.mark.parametrize(("fault", "stored"), [("drop_before", []), ("drop_after", ["lost"])])
def test_proxy_drops_once(proxy, notes, fault, stored):
    getattr(proxy, fault)(b"lost")
    query(proxy.url, "SELECT 1")
    with pytest.raises(psycopg.OperationalError):
        query(proxy.url, INSERT, "lost")
    assert notes() == stored
    assert query(proxy.url, "SELECT 'lost'") == [("lost",)]


def test_proxy_delivers_late_after_the_client_has_gone(proxy, notes):
    fault = proxy.hold(drop_client=True)
    with pytest.raises(psycopg.OperationalError):
        query(proxy.url, INSERT, "late")
    assert notes() == []
    fault.deliver()
    assert notes() == ["late"]


def test_proxy_holds_and_stalls_a_waiting_client(proxy):
    with ThreadPoolExecutor() as threads:
        fault = proxy.hold()
        held = threads.submit(query, proxy.url, "SELECT 1")
        assert fault.triggered.wait(30)
        proxy.stall()
        stalled = threads.submit(query, proxy.url, "SELECT 2")
        with pytest.raises(TimeoutError):
            stalled.result(0.2)
        proxy.resume()
        assert stalled.result() == [(2,)]
        assert not held.done()
        fault.deliver()
        assert held.result() == [(1,)]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("client", ["chat_openai", "chat_anthropic"])
def test_provider_answers_langchain(provider, client, streaming):
    provider.queue(Reply("One moment", CALLS, thinking="Let me see", signature="sig"))
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    options = thinking if client == "chat_anthropic" else {}
    reply = getattr(provider, client)(streaming=streaming, **options).invoke("Hi")
    assert bool(provider.requests[0].get("stream")) == streaming
    assert reply.text == "One moment"
    assert [ToolCall(c["name"], c["args"], c["id"]) for c in reply.tool_calls] == CALLS
    assert reply.usage_metadata["total_tokens"] == 18
    if client == "chat_anthropic":
        assert reply.content[0].items() >= {"thinking": "Let me see", "signature": "sig"}.items()


@pytest.mark.parametrize("streaming", [False, True])
def test_provider_answers_llamaindex(provider, streaming):
    from llama_index.core.llms import ChatMessage

    provider.respond = lambda request: Reply(request["messages"][0]["content"], CALLS)
    model, prompt = provider.llamaindex_openai(), [ChatMessage("Say this back")]
    reply = list(model.stream_chat(prompt))[-1] if streaming else model.chat(prompt)
    calls = model.get_tool_calls_from_response(reply)
    assert reply.message.content == "Say this back"
    assert [ToolCall(c.tool_name, c.tool_kwargs, c.tool_id) for c in calls] == CALLS


@pytest.mark.parametrize("client", ["chat_openai", "chat_anthropic"])
def test_provider_refuses_broken_tool_sequences(provider, client):
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

    model, user = getattr(provider, client)(), HumanMessage("Hi")
    call = AIMessage("", tool_calls=[{"name": "f", "args": {}, "id": id} for id in "ab"])
    a, b = (ToolMessage("done", tool_call_id=id) for id in "ab")
    assert model.invoke([user, call, b, a, user]).text == "OK"
    broken = [[a], [call], [call, a], [call, a, user], [call, user, a, b], [call, a, b, b]]
    for messages in broken:
        with pytest.raises(Exception, match="400"):
            model.invoke([user, *messages])
    assert len(provider.rejections) == len(broken)
