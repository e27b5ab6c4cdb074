"""This module runs the real llama-server on a free loopback port, as an oracle."""

import http.client
import json
import socket
import subprocess
from contextlib import closing, contextmanager

from tests.support.oracles import llama_cpp
from tests.support.server import JSON, wait_until


@contextmanager
def llama_server(model, *arguments):
    """Yields a function that posts a body to a path, or gets the path. It returns the JSON."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def send(path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            if body is None:
                connection.request("GET", path)
            else:
                connection.request("POST", path, json.dumps(body), JSON)
            return json.load(connection.getresponse())

    def is_ready():
        assert process.poll() is None
        try:
            return send("/health") == {"status": "ok"}
        except ConnectionError:
            return False

    command = [llama_cpp("llama-server"), "-m", model, "--port", port, "-t", 1, *arguments]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as process:
        try:
            wait_until(is_ready)
            yield send
        finally:
            process.kill()
