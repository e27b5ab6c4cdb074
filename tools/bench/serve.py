"""Starts `ntx-gds serve`, and measures the total rate of 1 client and of N at once. Other options go to the server."""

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

_WORDS = (
    "by",
    "of",
    "or",
    "to",
    "in",
    "is",
    "it",
    "as",
    "on",
    "at",
)  # one token each, in synthetic models too


@contextmanager
def running_server(arguments: list[str]) -> Iterator[int]:
    """Yields its port once the model has loaded."""
    command = [
        sys.executable,
        "-m",
        "ntx_gds",
        "serve",
        *arguments,
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    with subprocess.Popen(
        [*command, "--api-key", "bench"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert (log := server.stderr)
            for line in log:
                print(line, end="", file=sys.stderr)
                if serving := re.match(r"Serving .*:(\d+)/v1", line):
                    break
            else:
                sys.exit("The server did not start.")
            threading.Thread(target=_pass_on, args=(log,), daemon=True).start()
            yield int(serving[1])
        finally:
            server.terminate()
            server.wait()


def _pass_on(log: Iterator[str]) -> None:
    sys.stderr.writelines(line for line in log if not re.match(r"/v1/\S+ 200 ", line))


def complete(port: int, prompt: str, tokens: int) -> Any:
    """Streams one answer, and returns its usage."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "model": "any"}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(
            "POST", "/v1/completions", json.dumps(body), {"authorization": "Bearer bench"}
        )
        response = connection.getresponse().read()
    if not response.endswith(b"data: [DONE]\n\n"):
        sys.exit(f"The request failed: {response[-500:]!r}")
    return json.loads(response.split(b"data: ")[-2])["usage"]


def total_rate(port: int, clients: int, tokens: int, rng: random.Random) -> tuple[int, float]:
    """Tokens and seconds, prompts included. Each prompt is new, and is a count, which a model does not end."""
    starts = [rng.randrange(100, 1_000_000) for _ in range(clients)]
    prompts = [f"{start}, {start + 1}, {start + 2}," for start in starts]
    with ThreadPoolExecutor(clients) as pool:
        started = time.perf_counter()
        usages = list(pool.map(lambda prompt: complete(port, prompt, tokens), prompts))
    return sum(usage["completion_tokens"] for usage in usages), time.perf_counter() - started


def repeat_prompt(port: int, words: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    start = " ".join(rng.choices(_WORDS, k=words))
    for name, ending in (
        ("long prompt", "\nWhat is this?"),
        ("with a new ending", "\nWho wrote this?"),
    ):
        started = time.perf_counter()
        usage = complete(port, start + ending, 1)
        cached, seconds = (
            usage["prompt_tokens_details"]["cached_tokens"],
            time.perf_counter() - started,
        )
        new = usage["prompt_tokens"] - cached
        text = f"{new} new and {cached} cached tokens in {seconds:.2f} s"
        yield {
            "work": name,
            "text": text,
            "new_tokens": new,
            "cached_tokens": cached,
            "seconds": seconds,
        }


def measure(port: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    rng, rates = random.Random(0), []
    for clients in (1, options.clients):
        total_rate(port, clients, 3, rng)  # compiles the kernels for this many rows
        tokens, seconds = total_rate(port, clients, options.tokens, rng)
        rates.append(rate := tokens / seconds)
        text = f"{tokens} tokens in {seconds:.2f} s, {rate:.2f} tok/s, {rate / rates[0]:.2f}x"
        yield {
            "work": f"{clients:>3} at once",
            "text": text,
            "tok_s": rate,
            "tokens": tokens,
            "seconds": seconds,
        }
    if options.long_prompt:
        yield from repeat_prompt(port, options.long_prompt, rng)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.serve", description=__doc__, allow_abbrev=False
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
    options, arguments = parser.parse_known_args()
    with running_server(["--max-seqs", str(options.clients), *arguments]) as port:
        for result in measure(port, options):
            print(
                json.dumps(result) if options.json else f"{result['work']}: {result['text']}",
                flush=True,
            )


if __name__ == "__main__":
    main()
