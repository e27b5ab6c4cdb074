"""Runs the files that llama.cpp's converter writes, beside both oracles and on every backend.

The text is longer than the models' windows, pools and indexer budgets.
"""

import numpy as np
import pytest

from tests.support.backends import load, random_tokens, run
from tests.support.converted import MAIN_MODELS, RECIPES, converted_file
from tests.support.float_weights import with_mxfp4_as_floats
from tests.support.llama_logits import OTHER_BUILD, llama_cpp_all_logits
from tests.support.strict import assert_equals_numpy, assert_equals_transformers, assert_rows_close

pytestmark = pytest.mark.slow

TOLERANCE = 2e-3
KERNEL_TOLERANCE = 1e-2  # Tensor cores take FP16 inputs.
LLAMA_CPP_TOLERANCE = 1e-2  # Its attention on the CPU sums in FP16.


def prefill_and_decode(num_prompt_tokens):
    """Returns passes: a prompt in two pieces, single tokens, and a few pairs."""
    tokens = random_tokens(num_prompt_tokens)
    cut = num_prompt_tokens - 5
    return [tokens[:cut], tokens[cut:], *([token] for token in range(9)), *[[17, 18]] * 2]


@pytest.mark.parametrize("name", RECIPES)
def test_every_position_equals_transformers(name):
    model = RECIPES[name].build()
    assert_equals_transformers(converted_file(name), model, prefill_and_decode(300), TOLERANCE)


@pytest.mark.parametrize(
    "name", [name for name, recipe in RECIPES.items() if recipe.in_build_9222 or OTHER_BUILD]
)
def test_every_position_equals_llama_cpp(name, tmp_path):
    """The model is the steady one, because llama.cpp does not tell which choices it made."""
    path = converted_file(name, steady=True)
    passes = prefill_and_decode(300)
    with load(path, "numpy", context=1024) as runner:
        actual = run(runner, *passes)
    expected = llama_cpp_all_logits(with_mxfp4_as_floats(path, tmp_path), passes)
    assert_rows_close(actual, expected, LLAMA_CPP_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "cpu") for name in RECIPES),
        *((name, "emulated") for name in MAIN_MODELS),
        *(pytest.param(name, "gpu", marks=pytest.mark.gpu) for name in RECIPES),
    ],
)
def test_every_backend_equals_numpy(name, backend):
    passes = prefill_and_decode(30 if backend == "emulated" else 600)
    assert_equals_numpy(converted_file(name), backend, passes, KERNEL_TOLERANCE)


@pytest.mark.parametrize("name", MAIN_MODELS)
def test_the_comparisons_would_notice_any_parameter(name):
    """Each parameter in turn is flattened to its mean, in all layers that have it.

    That must move a tenth of the positions, which a near tie cannot explain.
    """
    import torch

    model = RECIPES[name].build()
    tokens = torch.tensor([random_tokens(100)])
    expected = model(tokens).logits[0]
    by_kind = {}
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            kind = ".".join(part for part in key.split(".") if not part.isdigit())
            by_kind.setdefault(kind, []).append(tensor)

    unnoticed = []
    for kind, tensors in by_kind.items():
        originals = [tensor.clone() for tensor in tensors]
        for tensor in tensors:
            tensor.fill_(tensor.mean() if tensor.numel() > 1 else 1)
        errors = (model(tokens).logits[0] - expected).norm(dim=1) / expected.norm(dim=1)
        if np.quantile(errors.numpy(), 0.9) < 2 * TOLERANCE:
            unnoticed.append(kind)
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)
    assert not unnoticed
