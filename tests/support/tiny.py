"""Tiny random models, as real GGUF files that llama.cpp opens too."""

import zlib
from math import prod
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType

from ntx_gds.hub.convert.rope_factors import llama3_rope_factors
from ntx_gds.modelfile.gguf_write import TensorSpec, write_header
from tools.synthetic.blocks import random_blocks
from tools.synthetic.shapes import ROUTER, Shape, is_small
from tools.synthetic.vocab import byte_level_vocab

VOCAB = 300  # ids 0 to 255 are the bytes
SPECIALS = (
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
)  # the last three ids: BOS (never added), -, EOS
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_tiny(
    path,
    shape=None,
    *,
    arch="llama",
    layers=3,
    n_embd=256,
    heads=4,
    kv_heads=2,
    head_dim=64,
    n_ff=512,
    experts=0,
    experts_used=2,
    context=4096,
    types=GGMLQuantizationType.F32,
    tied=False,
    rope_freqs=False,
    alignment=32,
    shards=1,
    seed=0,
    metadata=None,
    extra=None,
    drop=(),
) -> Path:
    """Returns the file, or the first shard of `NAME-00001-of-0000N.gguf`.

    A `shape` stands for the sizes.
    `types` is the type of every matrix, or a function of its name; vectors and routers are F32. `metadata`
    overrides keys, and None removes one. `extra` adds or replaces tensors, as F32 or F16 arrays; `drop` omits some.
    A tensor's values depend only on the seed and its own name, shape and type.
    `output.weight` comes last, so a split model has it in the last shard.
    """
    sizes = (
        layers,
        n_embd,
        heads,
        kv_heads,
        head_dim,
        n_ff,
        arch,
        VOCAB,
        context,
        10_000.0,
        8 * rope_freqs,
        tied,
    )
    shape = shape or Shape(*sizes, experts, experts_used)
    type_of = types if callable(types) else lambda name: types
    names = sorted(shape.tensors().items(), key=lambda item: item[0] == "output.weight")
    tensors = {
        name: _tensor(shape, name, sizes, type_of, seed)
        for name, sizes in names
        if name not in drop
    }
    tensors |= {name: _plain(name, values) for name, values in (extra or {}).items()}
    aligned = {} if alignment == 32 else {"general.alignment": alignment}
    keys = {
        key: value
        for key, value in (_metadata(shape) | aligned | (metadata or {})).items()
        if value is not None
    }
    if shards == 1:
        return _write(Path(path), keys, list(tensors.values()), alignment)
    return _write_split(
        Path(path), [keys] + [aligned] * (shards - 1), list(tensors.values()), alignment
    )


def _metadata(shape):
    pre = "smollm" if shape.arch == "llama" else "qwen2"
    return {
        **shape.metadata(),
        "general.name": "tiny",
        **byte_level_vocab(VOCAB, SPECIALS, pre, bos=SPECIALS[0], eos=SPECIALS[2]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHATML,
    }


def _tensor(shape, name, sizes, type_of, seed):
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if (
        name == "rope_freqs.weight"
    ):  # a short original context, so that the factors matter within a few hundred tokens
        return _plain(
            name, llama3_rope_factors(shape.head_dim, shape.rope_base, 8, original_context=128)
        )
    if is_small(name, sizes):
        return _plain(name, shape.floats(name, sizes, rng, 0.3))
    type = GGMLQuantizationType.F32 if name.endswith(ROUTER) else type_of(name)
    rows, columns = prod(sizes[:-1]), sizes[-1]
    return TensorSpec(name, type, sizes), random_blocks(
        type, rows, columns, rng, shape.std(name, columns)
    )


def _plain(name, values):
    if values.dtype == np.float16:
        return TensorSpec(name, GGMLQuantizationType.F16, values.shape), values
    return TensorSpec(name, GGMLQuantizationType.F32, values.shape), values.astype(np.float32)


def _write(path, keys, tensors, alignment):
    offsets = write_header(path, keys, [spec for spec, _ in tensors], alignment)
    with path.open("r+b") as file:
        for offset, (_, data) in zip(offsets, tensors, strict=True):
            file.seek(offset)
            file.write(data.tobytes())
    return path


def _write_split(path, shard_keys, tensors, alignment):
    count, total = len(shard_keys), len(tensors)
    paths = [
        path.with_name(f"{path.stem}-{number + 1:05}-of-{count:05}.gguf") for number in range(count)
    ]
    for number, keys in enumerate(shard_keys):
        split = {
            "split.no": np.uint16(number),
            "split.count": np.uint16(count),
            "split.tensors.count": np.int32(total),
        }
        _write(
            paths[number],
            keys | split,
            tensors[number * total // count : (number + 1) * total // count],
            alignment,
        )
    return paths[0]
