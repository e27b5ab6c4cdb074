"""These tests check the API key, the guards against browsers, the limits and slow clients."""

import json
import socket
from contextlib import closing

import openai
import pytest

from ntx_gds.server.limits import MAX_BODY_BYTES
from tests.support.scripted import write_scripted
from tests.support.server import CHAT, JSON, Server, streamed_content, user

pytestmark = pytest.mark.slow

BODY = json.dumps({"model": "any", "messages": user("Hi"), "max_tokens": 1})


@pytest.fixture(scope="module")
def server(tmp_path_factory, endless):
    limits = {"MAX_QUEUED": 3}
    with closing(
        Server(tmp_path_factory.mktemp("server"), endless, "--max-seqs", 2, limits=limits)
    ) as server:
        yield server


def test_a_key_guards_all_but_health(serve, endless):
    server = serve(endless, key="sesame")
    assert server.chat("Hi", max_tokens=1).choices[0].message.content == "Tick"
    assert server.health()[0] == 200
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="sesam").models.list()
    for method, path in (
        ("POST", CHAT),
        ("POST", "/v1/completions"),
        ("GET", "/v1/models/a"),
        ("GET", "/metrics"),
    ):
        for header in ("", "Bearer", "Basic sesame", "Bearer sesame1", "Bearer \xff"):
            assert server.request(method, path, BODY, JSON | {"authorization": header})[0] == 401
    headers = {"authorization": "bearer sesame", "host": "proxy.example"}
    assert server.request("POST", CHAT, BODY, headers)[0] == 200
    assert "sesame" not in server.log


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        (
            "POST",
            CHAT,
            BODY,
            {"content-type": "Application/JSON; charset=utf-8", "host": "localhost:1"},
            200,
        ),
        ("POST", CHAT, BODY, JSON | {"host": "[::1]:1"}, 200),
        ("POST", CHAT, BODY, {"content-type": "text/plain; application/json"}, 415),
        ("POST", CHAT, BODY, {}, 415),
        ("POST", CHAT, BODY, JSON | {"host": "127.0.0.1.rebound.example"}, 403),
        ("GET", "/metrics", None, {"host": "rebound.example"}, 403),
        ("OPTIONS", CHAT, None, {"origin": "https://page.example"}, 405),
        ("GET", "/docs", None, {}, 404),
        ("GET", "/v1/models/other", None, {}, 404),
        ("POST", CHAT, "", JSON, 400),
        ("POST", CHAT, b"\xff{", JSON, 400),
        ("POST", CHAT, "[" * 1_000_000, JSON, 400),
        ("POST", CHAT, None, JSON | {"content-length": str(MAX_BODY_BYTES + 1)}, 413),
        ("POST", CHAT, [b" " * (1 << 20)] * 9, JSON, 413),
        ("POST", CHAT, BODY.ljust(MAX_BODY_BYTES), JSON, 200),
    ],
    ids=range(15),
)
def test_statuses(server, method, path, body, headers, status):
    actual_status, text = server.request(method, path, body, headers)
    assert actual_status == status
    if status != 200:
        assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}


def test_a_full_queue_gets_429_and_frees_as_clients_leave(server):
    server.hold()
    streams = [server.chat("Hi", stream=True, max_tokens=2) for _ in range(5)]
    with pytest.raises(openai.RateLimitError) as raised:
        server.chat("Hi")
    assert raised.value.response.headers["retry-after"]
    streams.pop().close()
    server.wait_for("ntx_open_requests", 4)
    streams.append(server.chat("Hi", stream=True, max_tokens=2))
    server.release()
    for stream in streams:
        assert streamed_content(stream) == "TickTock"


def test_a_body_that_stalls_gets_408(serve, endless):
    server = serve(endless, limits={"STALL_S": 0.2})
    assert server.request("POST", CHAT, "{", JSON | {"content-length": "2"})[0] == 408


def unread_stream(server, **fields):
    """Starts a stream on a connection with a tiny receive buffer, and reads none of it."""
    connection = server.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request(
        "POST",
        CHAT,
        json.dumps({"model": "any", "messages": user("Hi"), "stream": True} | fields),
        JSON,
    )
    return connection


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "wordy.gguf"
    return write_scripted(path, ["é" * 5000], endless=True, context=1 << 17)


def test_a_slow_reader_stalls_nobody_and_loses_nothing(serve, wordy):
    server = serve(wordy, limits={"STALL_S": 600})
    # The stream has 9 MB, which is more than the kernel buffers.
    with closing(unread_stream(server, max_tokens=150, n=2)) as connection:
        server.wait_for("ntx_generated_tokens_total", 300)
        assert server.chat("Hi", max_tokens=2).choices[0].message.content == "é" * 10_000
        server.wait_for("ntx_open_requests", 1)
        lines = [line for line in connection.getresponse() if line.startswith(b"data: {")]
    events = [json.loads(line.removeprefix(b"data: ")) for line in lines]
    contents = [event["choices"][0]["delta"].get("content", "") for event in events]
    assert len("".join(contents)) == 300 * 5000


def test_a_client_that_stops_reading_is_dropped(serve, wordy):
    server = serve(wordy, "-c", 1 << 17, limits={"STALL_S": 1})
    with closing(unread_stream(server)):
        server.wait_for("ntx_requests_total", 1, "499")
        server.wait_until_idle()
        assert server.metric("ntx_generated_tokens_total") < 100_000
