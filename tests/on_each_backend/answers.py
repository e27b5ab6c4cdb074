"""Compares greedy answers from passes of different shapes, which round differently."""

import numpy as np

ROUNDING = 0.05  # of a log-probability
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


def assert_alike(ours, theirs):
    """Each is a list of (token, logprob). They may part only where two tokens are about as likely."""
    assert len(ours) == len(theirs) > 0
    parting = next((at for at, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a[0] != b[0]), len(ours))
    logprobs = ([logprob for _, logprob in answer[: parting + 1]] for answer in (ours, theirs))
    np.testing.assert_allclose(*logprobs, rtol=0, atol=ROUNDING)
