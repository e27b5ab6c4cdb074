"""Runs llama.cpp's programs, which the tests use as an independent reference."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def llama_cpp(program: str) -> Path:
    """Returns the path of one of llama.cpp's programs.

    Without the program the test skips. In CI it fails, since a skip would pass unnoticed there.
    """
    found = shutil.which(program)
    if found:
        return Path(found)
    reason = (
        f"{program} is not on PATH; "
        "tools/check.py installs llama.cpp where micromamba, mamba or conda is present"
    )
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def llama_tokenize(model: Path, text: str, *flags: str) -> list[int]:
    """Returns the token ids that llama-tokenize gives the text."""
    command = [llama_cpp("llama-tokenize"), "-m", model]
    command += ["--stdin", "--ids", "--no-escape", "--log-disable", *flags]
    process = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(process.stdout)


def llama_cpp_logits(model: Path, prompt: str) -> tuple[list[int], np.ndarray]:
    """Returns the prompt's token ids, and llama.cpp's logits for the token that follows them.

    Both come through files, as llama.cpp sometimes exits before its last log lines are written.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = [llama_cpp("llama-debug"), "-m", model, "-p", prompt, "--no-escape"]
        command += ["-t", "1", "-c", "2048"]
        command += ["--save-logits", "--logits-output-dir", folder]
        process = subprocess.run(command, capture_output=True)
        assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
        token_ids = np.fromfile(Path(folder, f"llamacpp-{model.stem}-tokens.bin"), np.int32)
        logits = np.fromfile(Path(folder, f"llamacpp-{model.stem}.bin"), np.float32)
        return token_ids.tolist(), logits
