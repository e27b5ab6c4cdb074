"""Writes inputs, runs `batch`, and reads what it wrote."""

import json
import subprocess
import time
from contextlib import contextmanager

from tests.support.program import COMMAND, ROOT


def write_lines(path, lines):
    path.write_text(
        "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
    )
    return path


def prompts(count):
    return [
        {"custom_id": f"p{n}", "prompt": f"Count from {n}:", "max_tokens": 4 + n % 9}
        for n in range(count)
    ]


def command(model, source, output, *more):
    return [
        *COMMAND,
        *map(
            str, ["batch", "-m", model, source, "-o", output, "--backend", "cpu", "-c", 256, *more]
        ),
    ]


def batch(*arguments, status=0, cwd=ROOT, **popen):
    result = subprocess.run(
        command(*arguments), capture_output=True, text=True, cwd=cwd, timeout=600, **popen
    )
    assert "Traceback" not in result.stderr and result.returncode == status, result.stderr
    return result


@contextmanager
def started(*arguments, **popen):
    with subprocess.Popen(
        command(*arguments), stderr=subprocess.PIPE, text=True, cwd=ROOT, **popen
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_rows(process, output, count):
    while not output.exists() or output.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


def rows(output):
    """By line of the input."""
    found = [json.loads(line) for line in output.read_text().splitlines()]
    by_line = {int(row["id"].rpartition("_")[2]): row for row in found}
    assert len(by_line) == len(found)
    return dict(sorted(by_line.items()))


def texts(output):
    """By line; an error's code where there is no answer."""
    return {
        line: row["error"]["code"] if row["error"] else _text(row)
        for line, row in rows(output).items()
    }


def _text(row):
    choice = row["response"]["body"]["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]
