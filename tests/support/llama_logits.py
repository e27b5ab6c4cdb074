"""Gets llama.cpp's logits at every position, through libllama.

The library loads in a process of its own, since it brings its own OpenMP and C++ runtimes.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_float,
    c_int8,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_void_p,
)
from pathlib import Path

import numpy as np

# This variable may name the folder of another build's libllama.so.
OTHER_BUILD = os.environ.get("NTX_TEST_LIBLLAMA")
_CONTEXT = 1024
_EVAL_CALLBACK_WORD = 22  # where f5e6915's context parameters have cb_eval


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


class _Tensor(ctypes.Structure):
    """Has the leading fields of a ggml_tensor."""

    _fields_ = (("type", c_int32), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4))


class _ChoiceRecorder:
    """Keeps the results of the graph's routers and top-k nodes, through llama.cpp's callback."""

    def __init__(self, call):
        self._call = call
        self.choices = {"routing": [], "picks": []}
        self.callback = ctypes.CFUNCTYPE(c_bool, POINTER(_Tensor), c_bool, c_void_p)(self._on_node)
        self.start_pass()

    def start_pass(self):
        self._next_layer = dict.fromkeys(self.choices, 0)

    def _on_node(self, tensor, is_question, user_data):
        kind = None
        if self._call("ggml_get_name", c_char_p, tensor).startswith(b"ffn_moe_topk-"):
            kind = "routing"
        elif self._call("ggml_op_desc", c_char_p, tensor) == b"TOP_K":
            kind = "picks"
        if is_question:
            return kind is not None
        if kind:
            self._record(kind, tensor)
        return True

    def _record(self, kind, tensor):
        data = self._call("ggml_get_data", c_void_p, tensor)
        nbytes = self._call("ggml_nbytes", c_size_t, tensor)
        shape = list(tensor.contents.ne)[::-1]
        strides = list(tensor.contents.nb)[::-1]
        values = np.ndarray(shape, np.int32, ctypes.string_at(data, nbytes), strides=strides)
        layers = self.choices[kind]
        if self._next_layer[kind] == len(layers):
            layers.append([])
        layers[self._next_layer[kind]] += values.reshape(-1, shape[-1]).tolist()
        self._next_layer[kind] += 1


def llama_cpp_all_logits(model, passes):
    """Decodes one sequence, with a call for each list of tokens. Returns [token, vocabulary]."""
    return _run_in_process(model, passes)


def llama_cpp_choices(model, passes):
    """Returns the logits, the routing and the indexers' picks. It needs the build f5e6915.

    The last two are [layer][position][rank].
    """
    with tempfile.NamedTemporaryFile("r") as file:
        logits = _run_in_process(model, passes, file.name)
        choices = json.load(file)
    return logits, choices["routing"], choices["picks"]


def _run_in_process(model, passes, *choices_path):
    from tests.support.oracles import llama_cpp

    folder = OTHER_BUILD or llama_cpp("llama-debug").resolve().parents[1] / "lib"
    process = subprocess.run(
        [sys.executable, "-P", __file__, Path(folder, "libllama.so"), model, *choices_path],
        input=json.dumps(passes).encode(),
        capture_output=True,
        cwd=folder,  # A build may look there for its backends.
    )
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    return np.frombuffer(process.stdout, np.float32).reshape(sum(map(len, passes)), -1)


def _main(library, model_path, choices_path=None):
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
    recorder = _ChoiceRecorder(call)
    if choices_path:
        callback = c_void_p.from_buffer(context_params, 4 * _EVAL_CALLBACK_WORD)
        callback.value = ctypes.cast(recorder.callback, c_void_p).value
    context = handle("llama_init_from_model", model, context_params)
    call("llama_set_n_threads", None, context, 1, 1)

    for tokens in json.load(sys.stdin):
        count = len(tokens)
        wants_logits = (c_int8 * count)(*[1] * count)
        batch = _Batch(n_tokens=count, token=(c_int32 * count)(*tokens), logits=wants_logits)
        recorder.start_pass()
        assert call("llama_decode", c_int32, context, batch) == 0
        logits = call("llama_get_logits", POINTER(c_float), context)
        sys.stdout.buffer.write(ctypes.string_at(logits, 4 * count * vocab_size))
    if choices_path:
        Path(choices_path).write_text(json.dumps(recorder.choices))


if __name__ == "__main__":
    _main(*sys.argv[1:])
