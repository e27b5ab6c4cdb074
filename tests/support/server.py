"""This module starts `ntx-gds serve` on a free loopback port, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.program import ROOT

CHAT = "/v1/chat/completions"
JSON = {"content-type": "application/json"}


def wait_until(condition):
    """Polls until `condition` returns a true value, and returns that. Fails after two minutes."""
    deadline = time.monotonic() + 120
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline
        time.sleep(0.02)


def user(text):
    return [{"role": "user", "content": text}]


def streamed_content(chunks):
    """Joins the content of a chat stream's chunks."""
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


class Server:
    """Runs a server process, whose passes can be held through `folder` (see gated.py).

    `limits` overrides values of ntx_gds.server.limits. The model may still be loading on return.
    """

    def __init__(self, folder, model, *arguments, limits=None, key=None, backend="cpu"):
        self.folder = folder
        self._headers = {"authorization": f"Bearer {key}"} if key else {}
        (folder / "limits.json").write_text(json.dumps(limits or {}))

        command = [sys.executable, "-m", "tests.support.gated", folder, "serve"]
        command += ["-m", model, "--port", 0, "--backend", backend, *arguments]
        env = os.environ | {"NTX_API_KEY": key or ""}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=env, stderr=log)
        wait_until(self._is_listening_or_dead)
        assert "Listening" in self.log, self.log

        self.port = int(re.search(r"Listening on http://127.0.0.1:(\d+)", self.log)[1])
        self.origin = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"
        self.client = openai.OpenAI(
            base_url=self.url, api_key=key or "none", max_retries=0, timeout=300
        )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.client.close()
        assert "Traceback" not in self.log, self.log

    def chat(self, messages, **fields):
        """Sends a greedy chat through the openai client. A string stands for one user message."""
        if isinstance(messages, str):
            messages = user(messages)
        body = {"model": "any", "messages": messages, "temperature": 0} | fields
        return self.client.chat.completions.create(**body)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, text, **fields):
        """Posts a chat. Returns the connection, with the response unread."""
        connection = self.connect()
        body = json.dumps({"model": "any", "messages": user(text), "temperature": 0} | fields)
        connection.request("POST", CHAT, body, JSON | self._headers)
        return connection

    def request(self, method, path, body=None, headers=None):
        """Sends a raw request. Returns the status and the body's text."""
        if headers is None:
            headers = self._headers
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self):
        status, text = self.request("GET", "/health", headers={})
        return status, json.loads(text)

    def metric(self, name, *labels):
        """Returns the value of the sample with these label values, or None if there is none."""
        _, text = self.request("GET", "/metrics")
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if sample.name == name and tuple(sample.labels.values()) == labels:
                    return sample.value
        return None

    def wait_for(self, name, value, *labels):
        """Waits until a metric has a value."""
        wait_until(lambda: self.metric(name, *labels) == value)

    def wait_until_ready(self):
        """Waits until the model has loaded."""
        wait_until(lambda: self.health()[0] == 200)

    def wait_until_idle(self):
        self.wait_for("ntx_open_requests", 0)
        self.wait_for("ntx_sequences", 0, "waiting")
        self.wait_for("ntx_kv_pages_in_use", 0)

    def hold(self):
        """Makes the next pass wait until `release`."""
        (self.folder / "pass").touch()

    def wait_until_held(self):
        wait_until((self.folder / "pass.held").exists)

    def release(self):
        (self.folder / "pass").unlink()

    def _is_listening_or_dead(self):
        return re.search(r"Listening on .*\n", self.log) or self.process.poll() is not None
