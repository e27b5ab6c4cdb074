"""Gets llama.cpp's logits at every position, through libllama.

The library loads in a process of its own, since it brings its own OpenMP and C++ runtimes.
"""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import POINTER, c_float, c_int8, c_int32, c_uint32, c_void_p
from pathlib import Path

import numpy as np

# This variable may name the folder of another build's libllama.so.
OTHER_BUILD = os.environ.get("NTX_TEST_LIBLLAMA")
_CONTEXT = 1024


class _Params(ctypes.Structure):
    """Has room for the parameters of a model or of a context, in any build."""

    _fields_ = (("words", c_uint32 * 256),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", POINTER(c_int32)),
        ("embd", c_void_p),
        ("pos", c_void_p),
        ("n_seq_id", c_void_p),
        ("seq_id", c_void_p),
        ("logits", POINTER(c_int8)),
    )


def llama_cpp_all_logits(model, passes):
    """Decodes one sequence, with a call for each list of tokens. Returns [token, vocabulary]."""
    from tests.support.oracles import llama_cpp

    folder = OTHER_BUILD or llama_cpp("llama-debug").resolve().parents[1] / "lib"
    process = subprocess.run(
        [sys.executable, "-P", __file__, Path(folder, "libllama.so"), model],
        input=json.dumps(passes).encode(),
        capture_output=True,
        cwd=folder,  # A build may look there for its backends.
    )
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    return np.frombuffer(process.stdout, np.float32).reshape(sum(map(len, passes)), -1)


def _main(library, model_path):
    llama = ctypes.CDLL(library)

    def call(name, result_type, *args):
        function = getattr(llama, name)
        function.restype = result_type
        return function(*args)

    def handle(name, *args):
        address = call(name, c_void_p, *args)
        assert address, f"{name} failed"
        return c_void_p(address)

    call("ggml_backend_load_all", None)
    model_params = call("llama_model_default_params", _Params)
    model = handle("llama_model_load_from_file", os.fsencode(model_path), model_params)
    vocab_size = call("llama_vocab_n_tokens", c_int32, handle("llama_model_get_vocab", model))
    context_params = call("llama_context_default_params", _Params)
    context_params.words[:2] = _CONTEXT, _CONTEXT  # n_ctx and n_batch
    context = handle("llama_init_from_model", model, context_params)
    call("llama_set_n_threads", None, context, 1, 1)

    for tokens in json.load(sys.stdin):
        count = len(tokens)
        wants_logits = (c_int8 * count)(*[1] * count)
        batch = _Batch(n_tokens=count, token=(c_int32 * count)(*tokens), logits=wants_logits)
        assert call("llama_decode", c_int32, context, batch) == 0
        logits = call("llama_get_logits", POINTER(c_float), context)
        sys.stdout.buffer.write(ctypes.string_at(logits, 4 * count * vocab_size))


if __name__ == "__main__":
    _main(*sys.argv[1:])
