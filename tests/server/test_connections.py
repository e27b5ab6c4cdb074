"""These tests check connections that send nothing, or too little, and the limit on open files."""

import json
import os
import resource
import select
import signal
import socket
import time
from contextlib import ExitStack, closing, suppress

import pytest

from tests.support.server import CHAT, JSON, Server, user, wait_until

pytestmark = pytest.mark.slow

DEADLINE_S = 2.0  # Clients that do not dawdle must meet it on a busy machine too.
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
BODY = json.dumps({"model": "any", "messages": user("Hi"), "max_tokens": 1}).encode()
POST = (
    b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)


@pytest.fixture(scope="module")
def impatient(tmp_path_factory, endless):
    limits = {"HEADERS_S": DEADLINE_S, "STALL_S": DEADLINE_S}
    with closing(Server(tmp_path_factory.mktemp("server"), endless, limits=limits)) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def dribble(client):
    """Sends a byte every 50 ms until the server responds or hangs up. Returns what it sent back."""
    with suppress(ConnectionError):
        for _ in range(600):
            if select.select([client], [], [], 0.05)[0]:
                return client.recv(4096)
            client.sendall(b"a")
        pytest.fail("The server is still waiting.")
    return b""


def wait_for_a_deadline_to_pass(server):
    with connect(server) as silent:
        assert silent.recv(1) == b""


def test_a_silent_connection_is_closed(impatient):
    wait_for_a_deadline_to_pass(impatient)


@pytest.mark.parametrize("kept_alive", [False, True])
def test_dribbled_headers_do_not_extend_the_deadline(impatient, kept_alive):
    with closing(impatient.connect()) as connection:
        connection.connect()
        if kept_alive:
            connection.request("GET", "/health")
            connection.getresponse().read()
        connection.sock.sendall(b"GET /health HTTP/1.1\r\nX-Slow: ")
        assert dribble(connection.sock) == b""


def test_a_dribbled_body_gets_408(impatient):
    with connect(impatient) as client:
        client.sendall(POST % 100_000)
        assert dribble(client).startswith(b"HTTP/1.1 408")


def test_the_body_of_a_refused_request_cannot_hold_the_connection(impatient):
    with closing(impatient.connect()) as connection:
        connection.request("POST", "/nowhere", None, {"content-length": "100000"})
        connection.getresponse().read()
        assert dribble(connection.sock) == b""


def test_no_deadline_runs_during_an_answer_or_between_requests(impatient):
    impatient.hold()
    with closing(impatient.send("Hi", max_tokens=1)) as connection:
        impatient.wait_until_held()
        wait_for_a_deadline_to_pass(impatient)
        impatient.release()
        assert b"Tick" in connection.getresponse().read()
        wait_for_a_deadline_to_pass(impatient)
        connection.request("POST", CHAT, BODY, JSON)
        assert b"Tick" in connection.getresponse().read()


def test_no_deadline_runs_during_a_pipelined_request(impatient):
    impatient.hold()
    with connect(impatient) as client:
        client.sendall(HEALTH + POST % len(BODY) + BODY)
        impatient.wait_until_held()
        wait_for_a_deadline_to_pass(impatient)
        impatient.release()
        received = b""
        while b"Tick" not in received:
            piece = client.recv(4096)
            assert piece
            received += piece


def test_a_request_that_arrives_while_the_server_stands_still_is_answered(impatient):
    with connect(impatient) as client:
        impatient.health()  # The server accepts connections in order, so it has the client's.
        impatient.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, impatient.process.pid, os.WSTOPPED)
        try:
            client.sendall(HEALTH)
            time.sleep(DEADLINE_S)
        finally:
            impatient.process.send_signal(signal.SIGCONT)
        assert client.recv(4096).startswith(b"HTTP/1.1")


def limit_open_files(server, limit):
    _, hard_limit = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, hard_limit))


def num_open_files(server):
    return len(os.listdir(f"/proc/{server.process.pid}/fd"))


@pytest.fixture
def many_sockets():
    """Lets this process open as many sockets as the system allows. They close after the test."""
    original = resource.getrlimit(resource.RLIMIT_NOFILE)
    _, hard_limit = original
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with ExitStack() as stack:
        yield stack
    resource.setrlimit(resource.RLIMIT_NOFILE, original)


def test_more_silent_connections_than_descriptors(serve, endless, many_sockets):
    server = serve(endless, limits={"HEADERS_S": 600})
    wait_until(lambda: server.health()[0] == 200)
    limit_open_files(server, 1024)
    server.hold()
    waiting = many_sockets.enter_context(closing(server.send("Hi", max_tokens=1)))
    server.wait_until_held()
    for _ in range(1030):
        many_sockets.enter_context(connect(server))

    assert server.health()[0] == 200
    assert num_open_files(server) < 600
    server.release()
    assert b"Tick" in waiting.getresponse().read()
    assert server.log.count("ulimit -n") == 1

    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(60) == 0


def test_descriptors_that_run_out_early_are_taken_from_idle_connections(
    serve, endless, many_sockets
):
    server = serve(endless, limits={"HEADERS_S": 600})
    wait_until(lambda: server.health()[0] == 200)
    limit_open_files(server, num_open_files(server) + 2)
    for _ in range(8):
        many_sockets.enter_context(connect(server))
    assert server.health()[0] == 200
    assert server.log.count("ulimit -n") == 1
