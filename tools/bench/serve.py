"""Measures the server's throughput with concurrent clients, and what its prefix cache saves."""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

_DESCRIPTION = (
    "Starts `ntx-gds serve`, and measures the total rate of 1 client and of N at once. "
    "Other options go to the server."
)

_HOST = "127.0.0.1"
_API_KEY = "bench"
_READY_LINE = re.compile(r"Serving .*:(?P<port>\d+)/v1")
_SUCCESSFUL_REQUEST_LINE = re.compile(r"/v1/\S+ 200 ")
_WARM_UP_TOKENS = 3

# Each of these words is one token, in synthetic models too.
_WORDS = ("by", "of", "or", "to", "in", "is", "it", "as", "on", "at")
_PROMPT_ENDINGS = {"long prompt": "\nWhat is this?", "with a new ending": "\nWho wrote this?"}


@contextmanager
def running_server(arguments: list[str]) -> Iterator[int]:
    """Starts `ntx-gds serve`, and yields its port once the model has loaded. Stops it on exit."""
    command = [sys.executable, "-m", "ntx_gds", "serve", *arguments]
    command += ["--host", _HOST, "--port", "0", "--api-key", _API_KEY]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr
            port = _wait_until_ready(server.stderr)
            threading.Thread(target=_forward_log, args=(server.stderr,), daemon=True).start()
            yield port
        finally:
            server.terminate()
            server.wait()


def _wait_until_ready(log: Iterator[str]) -> int:
    """Copies the server's log to stderr until the server is ready. Returns its port."""
    for line in log:
        print(line, end="", file=sys.stderr)
        ready = _READY_LINE.match(line)
        if ready:
            return int(ready["port"])
    sys.exit("The server did not start.")


def _forward_log(log: Iterator[str]) -> None:
    for line in log:
        if not _SUCCESSFUL_REQUEST_LINE.match(line):
            sys.stderr.write(line)


def complete(port: int, prompt: str, max_tokens: int) -> Any:
    """Streams one greedy completion to its end, and returns its `usage` object."""
    body = {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "model": "any",
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    headers = {"authorization": f"Bearer {_API_KEY}"}
    with closing(HTTPConnection(_HOST, port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse().read()
    if not response.endswith(b"data: [DONE]\n\n"):
        sys.exit(f"The request failed: {response[-500:]!r}")
    usage_event = response.split(b"data: ")[-2]
    return json.loads(usage_event)["usage"]


def run_clients(
    port: int, num_clients: int, max_tokens: int, rng: random.Random
) -> tuple[int, float]:
    """Sends a request from each client at once.

    Returns the tokens generated in all, and the seconds taken, prefill included.
    """
    # Each prompt is new to the prefix cache. It counts upwards, which a model does not end.
    prompts = []
    for _ in range(num_clients):
        start = rng.randrange(100, 1_000_000)
        prompts.append(f"{start}, {start + 1}, {start + 2},")
    with ThreadPoolExecutor(num_clients) as pool:
        started = time.perf_counter()
        usages = list(pool.map(lambda prompt: complete(port, prompt, max_tokens), prompts))
    num_tokens = sum(usage["completion_tokens"] for usage in usages)
    return num_tokens, time.perf_counter() - started


def measure_throughput(
    port: int, max_clients: int, max_tokens: int, rng: random.Random
) -> Iterator[dict[str, Any]]:
    """Yields a result for one client, then a result for `max_clients` at once."""
    rates = []
    for num_clients in (1, max_clients):
        # This compiles the kernels for that many rows.
        run_clients(port, num_clients, _WARM_UP_TOKENS, rng)
        num_tokens, seconds = run_clients(port, num_clients, max_tokens, rng)
        tok_s = num_tokens / seconds
        rates.append(tok_s)
        speedup = tok_s / rates[0]
        yield {
            "work": f"{num_clients:>3} at once",
            "text": f"{num_tokens} tokens in {seconds:.2f} s, {tok_s:.2f} tok/s, {speedup:.2f}x",
            "tok_s": tok_s,
            "tokens": num_tokens,
            "seconds": seconds,
        }


def measure_prefix_cache(port: int, num_words: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Sends a long prompt twice, with different endings. Yields each one's time to first token."""
    prefix = " ".join(rng.choices(_WORDS, k=num_words))
    for name, ending in _PROMPT_ENDINGS.items():
        started = time.perf_counter()
        usage = complete(port, prefix + ending, max_tokens=1)
        seconds = time.perf_counter() - started
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        new_tokens = usage["prompt_tokens"] - cached_tokens
        yield {
            "work": name,
            "text": f"{new_tokens} new and {cached_tokens} cached tokens in {seconds:.2f} s",
            "new_tokens": new_tokens,
            "cached_tokens": cached_tokens,
            "seconds": seconds,
        }


def measure(port: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yields each result as soon as it is known, in the form that `--json` prints."""
    rng = random.Random(0)
    yield from measure_throughput(port, options.clients, options.tokens, rng)
    if options.long_prompt:
        yield from measure_prefix_cache(port, options.long_prompt, rng)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.serve", description=_DESCRIPTION, allow_abbrev=False
    )
    parser.add_argument("--clients", type=int, default=16, metavar="N")
    parser.add_argument("--tokens", type=int, default=64, help="for each answer")
    parser.add_argument(
        "--long-prompt",
        type=int,
        metavar="WORDS",
        help="also send one twice, with different endings",
    )
    parser.add_argument("--json", action="store_true", help="a line for each result")
    options, server_arguments = parser.parse_known_args()

    with running_server(["--max-seqs", str(options.clients), *server_arguments]) as port:
        for result in measure(port, options):
            if options.json:
                print(json.dumps(result), flush=True)
            else:
                print(f"{result['work']}: {result['text']}", flush=True)


if __name__ == "__main__":
    main()
