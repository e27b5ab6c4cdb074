"""Outside programs that the tests compare us with."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest


def llama_cpp(program: str) -> Path:
    """One of llama.cpp's programs. Without it the test skips, except in CI, where a skip would pass unnoticed."""
    found = shutil.which(program)
    if found:
        return Path(found)
    reason = f"{program} is not on PATH; tools/check.py installs llama.cpp where micromamba, mamba or conda is present"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def llama_tokenize(model, text, *flags):
    command = [
        llama_cpp("llama-tokenize"),
        "-m",
        model,
        "--stdin",
        "--ids",
        "--no-escape",
        "--log-disable",
        *flags,
    ]
    return json.loads(
        subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    )


def llama_cpp_logits(model: Path, prompt: str) -> tuple[list[int], np.ndarray]:
    """The prompt's tokens, and the logits that follow the last of them.

    They come through files, as llama.cpp's programs sometimes exit before their last log lines are written.
    """
    with tempfile.TemporaryDirectory() as folder:
        command = [
            llama_cpp("llama-debug"),
            "-m",
            model,
            "-p",
            prompt,
            "-t",
            "1",
            "-c",
            "2048",
            "--no-escape",
        ]
        run = subprocess.run(
            [*command, "--save-logits", "--logits-output-dir", folder], capture_output=True
        )
        assert run.returncode == 0, run.stderr.decode(errors="replace")[-2000:]
        tokens, logits = (
            Path(folder, f"llamacpp-{model.stem}{ending}.bin") for ending in ("-tokens", "")
        )
        return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)
