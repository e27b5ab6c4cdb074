"""Runs llama.cpp's samplers on given logits, through libllama.

The library loads in a process of its own, since it brings its own OpenMP and C++ runtimes.
"""

import ctypes
import json
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_MAX_CONTEXT = 4096

# Each sampler has a constructor, whose arguments are these fields of the config.
_CONSTRUCTORS = {
    "top_n_sigma": ("top_n_sigma", {"top_n_sigma": c_float}),
    "top_k": ("top_k", {"top_k": c_int32}),
    "typ_p": ("typical", {"typical_p": c_float, "min_keep": c_size_t}),
    "top_p": ("top_p", {"top_p": c_float, "min_keep": c_size_t}),
    "min_p": ("min_p", {"min_p": c_float, "min_keep": c_size_t}),
    "temperature": ("temp", {"temperature": c_float}),
    "xtc": (
        "xtc",
        {
            "xtc_probability": c_float,
            "xtc_threshold": c_float,
            "min_keep": c_size_t,
            "seed": c_uint32,
        },
    ),
    "penalties": (
        "penalties",
        {
            "repeat_last_n": c_int32,
            "repeat_penalty": c_float,
            "frequency_penalty": c_float,
            "presence_penalty": c_float,
        },
    ),
}


class _ModelParams(ctypes.Structure):
    """Is llama_model_params, of which only one field matters here."""

    _fields_ = (("before", c_int64 * 8), ("vocab_only", c_bool), ("after", c_int64 * 16))


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


def llama_cpp_scores(program, vocabulary_path, cases):
    """Returns, for each case, the score of each token that llama.cpp's chain keeps.

    `program` is any of llama.cpp's. A case is a dict with "config", "token_ids" and "logits".
    """
    (library,) = program.resolve().parents[1].glob("lib/libllama.so")
    process = subprocess.run(
        [sys.executable, "-P", __file__, library, vocabulary_path],
        input=json.dumps(cases).encode(),
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode(errors="replace")[-2000:]
    return [dict(pairs) for pairs in json.loads(process.stdout)]


def _call_for_pointer(function, *arguments):
    function.restype = c_void_p
    pointer = function(*arguments)
    assert pointer
    return c_void_p(pointer)


def _load_vocabulary(llama, path):
    llama.llama_model_default_params.restype = _ModelParams
    params = llama.llama_model_default_params()
    params.vocab_only = True
    model = _call_for_pointer(llama.llama_model_load_from_file, path.encode(), params)
    return _call_for_pointer(llama.llama_model_get_vocab, model)


def _make_sampler(llama, vocabulary, name, config):
    if name != "dry":
        constructor, types = _CONSTRUCTORS[name]
        arguments = [c_type(config[field]) for field, c_type in types.items()]
        return _call_for_pointer(llama[f"llama_sampler_init_{constructor}"], *arguments)
    breakers = [text.encode() for text in config["dry_sequence_breakers"]]
    return _call_for_pointer(
        llama.llama_sampler_init_dry,
        vocabulary,
        _MAX_CONTEXT,
        c_float(config["dry_multiplier"]),
        c_float(config["dry_base"]),
        config["dry_allowed_length"],
        config["dry_penalty_last_n"],
        (c_char_p * len(breakers))(*breakers),
        c_size_t(len(breakers)),
    )


def _run_case(llama, vocabulary, config, token_ids, logits):
    if config["repeat_last_n"] == -1:  # llama-server does this, and not the library.
        config["repeat_last_n"] = _MAX_CONTEXT
    kept = np.zeros(len(logits), _CANDIDATE)
    kept["id"] = np.arange(len(logits))
    kept["logit"] = logits
    for name in config["samplers"]:
        sampler = _make_sampler(llama, vocabulary, name, config)
        for token in token_ids:
            llama.llama_sampler_accept(sampler, token)
        candidates = _Candidates(kept.ctypes.data, len(kept), -1, False)
        llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
        llama.llama_sampler_free(sampler)

        first = (candidates.data - kept.ctypes.data) // _CANDIDATE.itemsize
        kept = kept[first : first + candidates.size]
        # Some samplers only mask a token. Typical-p would then compute an entropy of NaN.
        kept = kept[kept["logit"] > -np.inf]
    return list(zip(kept["id"].tolist(), kept["logit"].tolist(), strict=True))


def _main(library, vocabulary_path):
    llama = ctypes.CDLL(library)
    vocabulary = _load_vocabulary(llama, vocabulary_path)
    cases = json.load(sys.stdin)
    json.dump([_run_case(llama, vocabulary, **case) for case in cases], sys.stdout)


if __name__ == "__main__":
    _main(*sys.argv[1:])
