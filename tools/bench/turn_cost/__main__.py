"""Measures what a turn of a coding agent's long conversation costs, outside the model.

A turn's cost is the wall time from the request's first byte to the end of a one-token answer, less
the time that the server's /metrics give for the model's passes. Each row has a server of its own.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tools.bench.talk.client import Client
from tools.bench.talk.server import HOST, Launch, Server, SideFailed
from tools.bench.turn_cost.agent import Conversation, Json
from tools.bench.turn_cost.apis import APIS
from tools.bench.turn_cost.model import CONTEXT, SHAPES, read_tokenizer, with_template, write_model

_TIMEOUT_S = 900
_COLUMNS = (
    "API",
    "Calls",
    "Prompt tokens",
    "New tokens",
    "First turn, ms",
    "Median, ms",
    "Worst, ms",
    "Pass, ms",
)


class _Turn(NamedTuple):
    cost_ms: float
    pass_ms: float
    prompt_tokens: int
    new_tokens: int


@contextmanager
def _serving(model: Path, options: argparse.Namespace) -> Iterator[int]:
    """Runs a server for the block, and yields its port."""
    command = [sys.executable, "-m", "ntx_gds", "serve", "-m", str(model), "-c", str(CONTEXT)]
    command += ["--port", "0", "--backend", "cpu", "--threads", "1"]
    if options.prompt_cache:
        command += ["--prompt-cache", tempfile.mkdtemp(dir=model.parent)]
    launch = Launch(command, {"NTX_API_KEY": ""}, options.checkout)
    server = Server(launch, _TIMEOUT_S, used_vram=lambda: 0)
    try:
        yield server.wait_until_ready()
    except SideFailed as failure:
        sys.exit(f"error: {failure}\n{server.log}")
    finally:
        server.close(grace_s=0)


def _time_request(port: int, url: str, body: Json) -> float:
    """Returns the seconds from the request's first byte to the answer's last."""
    data = json.dumps(body, ensure_ascii=False).encode()
    with closing(HTTPConnection(HOST, port, timeout=_TIMEOUT_S)) as connection:
        connection.connect()
        started = time.perf_counter()
        connection.request("POST", url, data, {"content-type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
        seconds = time.perf_counter() - started
    if response.status != 200:
        raise SideFailed(f"{url} answered {response.status}: {answer!r:.500}")
    return seconds


def _take_turn(port: int, url: str, body: Json) -> _Turn:
    client = Client(port, fields={}, timeout_s=_TIMEOUT_S, max_decode_s=0)
    before = client.metrics()
    seconds = _time_request(port, url, body)
    after = client.metrics()

    def growth(*key: str) -> float:
        return after.get(key, 0) - before.get(key, 0)

    if growth("ntx_requests_total", "200") != 1:  # A stream can fail after its status.
        raise SideFailed(f"the answer from {url} broke off")
    pass_s = sum(growth("ntx_pass_seconds_total", phase) for phase in ("prefill", "decode"))
    new_tokens = int(growth("ntx_prompt_tokens_total", "new"))
    cached_tokens = int(growth("ntx_prompt_tokens_total", "cached"))
    return _Turn(1e3 * (seconds - pass_s), 1e3 * pass_s, new_tokens + cached_tokens, new_tokens)


def _measure(model: Path, api_name: str, calls: str, options: argparse.Namespace) -> list[_Turn]:
    """Sends the conversation to a new server, and again after each further round."""
    with closing(open_gguf(model)) as file:
        tokenizer = load_tokenizer(file)
    conversation = Conversation(options.tokens, lambda text: len(tokenizer.encode(text)))
    api = APIS[api_name]
    fields: Json = {"model": "any", "stream": True}
    if calls == "one":
        fields |= api.one_call

    turns = []
    with _serving(model, options) as port:
        for _ in range(1 + options.turns):
            turns.append(_take_turn(port, api.url, api.make_body(conversation) | fields))
            conversation.add_round()
    return turns


def _figures(turns: list[_Turn]) -> list[str]:
    """Returns a row's figures. All but the first turn's own describe the later turns."""
    first, *later = turns
    figures = [
        statistics.median(turn.prompt_tokens for turn in later),
        statistics.median(turn.new_tokens for turn in later),
        first.cost_ms,
        statistics.median(turn.cost_ms for turn in later),
        max(turn.cost_ms for turn in later),
        statistics.median(turn.pass_ms for turn in later),
    ]
    return [f"{figure:,.0f}" for figure in figures]


def _parse_options(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.turn_cost", description=__doc__)
    parser.add_argument("tokenizer", help="a GGUF, a checkpoint's folder, or owner/repo")
    parser.add_argument("--template", type=Path, help="a Jinja file that replaces its template")
    parser.add_argument("--api", nargs="+", choices=APIS, default=list(APIS))
    parser.add_argument(
        "--calls",
        nargs="+",
        choices=("any", "one"),
        default=["any", "one"],
        help="how many calls an answer may have; one needs a grammar",
    )
    parser.add_argument("--shape", choices=SHAPES, default="window", help="the model's layers")
    parser.add_argument("--tokens", type=int, default=100_000, help="the least in the first turn")
    parser.add_argument("--turns", type=int, default=20, help="how many follow the first")
    parser.add_argument("--prompt-cache", action="store_true", help="turns on the disk cache")
    parser.add_argument("--checkout", type=Path, help="runs the server from another checkout")
    options = parser.parse_args(argv)
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    return options


def main(argv: list[str] | None = None) -> None:
    options = _parse_options(argv)
    tokenizer = read_tokenizer(options.tokenizer)
    if options.template:
        tokenizer = with_template(tokenizer, options.template.read_text(encoding="utf-8"))
    if "tokenizer.chat_template" not in tokenizer:
        sys.exit(f"error: {options.tokenizer} has no chat template. Give one with --template.")

    print("|", " | ".join(_COLUMNS), "|")
    print("|---|---|" + "--:|" * (len(_COLUMNS) - 2))
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "synthetic.gguf"
        write_model(model, options.shape, tokenizer)
        for api_name in options.api:
            for calls in options.calls:
                figures = _figures(_measure(model, api_name, calls, options))
                print("|", " | ".join([api_name, calls, *figures]), "|", flush=True)


if __name__ == "__main__":
    main()
