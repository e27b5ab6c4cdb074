"""Serves, on loopback, the part of the Hugging Face hub's HTTP API that downloads use."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee00" * 5


class MockHub(ThreadingHTTPServer):
    """Serves `repos` at `url`, and records each request's method and path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # name -> {file name -> bytes}
        self.gated = set()  # repositories that list their files but refuse to send them
        self.truncated = set()  # files whose body ends early
        self.requests = []

    def fetched(self):
        """Returns the sorted names of the files that have been downloaded."""
        return sorted(
            path.partition(f"{COMMIT}/")[2]
            for method, path in self.requests
            if method == "GET" and COMMIT in path
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        # A path is /api/models/OWNER/NAME or /OWNER/NAME/resolve/REVISION/FILE.
        segments = path.removeprefix("/api/models").lstrip("/").split("/")
        repo = "/".join(segments[:2])
        file_name = "/".join(segments[4:])
        files = self.server.repos.get(repo)
        if files is None:
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/"):
            listing = {
                "id": repo,
                "sha": COMMIT,
                "siblings": [{"rfilename": file} for file in files],
            }
            self.answer(200, json.dumps(listing).encode(), {})
        elif repo in self.server.gated:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif file_name not in files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.send_file(file_name, files[file_name])

    do_HEAD = do_GET

    def send_file(self, name, body):
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        if self.command == "GET" and name in self.server.truncated:
            body = body[:-10]  # HEAD has announced the full length.
        self.answer(200, body, headers)

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
