"""Starts `ntx-gds serve` on a free loopback port."""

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

CHAT, JSON = "/v1/chat/completions", {"content-type": "application/json"}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def user(text):
    return [{"role": "user", "content": text}]


class Server:
    """Passes can be held through `folder`, as gated.py says."""

    def __init__(self, folder, model, *arguments, limits=None, key=None, backend="cpu"):
        self.folder, self._headers = folder, {"authorization": f"Bearer {key}"} if key else {}
        (folder / "limits.json").write_text(json.dumps(limits or {}))
        command = [
            "-m",
            "tests.support.gated",
            folder,
            "serve",
            "-m",
            model,
            "--port",
            0,
            "--backend",
            backend,
        ]
        env = os.environ | {"NTX_API_KEY": key or ""}
        with (folder / "log").open("w") as log:
            command = [sys.executable, *map(str, [*command, *arguments])]
            self.process = subprocess.Popen(command, cwd=ROOT, env=env, stderr=log)
        wait_until(
            lambda: re.search(r"Listening on .*\n", self.log) or self.process.poll() is not None
        )
        assert "Listening" in self.log, self.log
        self.port = int(re.search(r"Listening on http://127.0.0.1:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}/v1"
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
        messages = user(messages) if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            **{"model": "any", "messages": messages, "temperature": 0} | fields
        )

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def send(self, text, **fields):
        """Posts a chat, and leaves its response unread."""
        connection = self.connect()
        body = json.dumps({"model": "any", "messages": user(text), "temperature": 0} | fields)
        connection.request("POST", CHAT, body, JSON | self._headers)
        return connection

    def request(self, method, path, body=None, headers=None):
        with closing(self.connect()) as connection:
            connection.request(method, path, body, self._headers if headers is None else headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def health(self):
        status, text = self.request("GET", "/health", headers={})
        return status, json.loads(text)

    def metric(self, name, *labels):
        families = text_string_to_metric_families(self.request("GET", "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return next(
            (s.value for s in samples if (s.name, *s.labels.values()) == (name, *labels)), None
        )

    def wait_for(self, name, value, *labels):
        wait_until(lambda: self.metric(name, *labels) == value)

    def wait_until_idle(self):
        self.wait_for("ntx_open_requests", 0)
        self.wait_for("ntx_sequences", 0, "waiting")
        self.wait_for("ntx_kv_pages_in_use", 0)

    def hold(self):
        (self.folder / "pass").touch()

    def wait_until_held(self):
        wait_until((self.folder / "pass.held").exists)

    def release(self):
        (self.folder / "pass").unlink()
