"""`logit_bias` comes as OpenAI's object or as llama.cpp's list of pairs.

Either form names a token by its id, or several tokens by their text. A bias of false is a ban.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ntx_gds.tokenizer.tokenizer import Tokenizer

MAX_LOGIT_BIASES = 1024
_MAX_TEXT_CHARS = 256
_MAX_BIAS = 100
_TOKEN_ID = re.compile("-?[0-9]{1,18}")

# The first item is a token id, or a text that is yet to be tokenized.
BiasEntry = tuple[int | str, float]


def parse_logit_bias(value: Any) -> tuple[BiasEntry, ...]:
    """Validates the field for pydantic, so it raises ValueError."""
    if not isinstance(value, dict | list):
        raise ValueError("it must be an object, or a list of [token, bias] pairs")
    if len(value) > MAX_LOGIT_BIASES:
        raise ValueError(f"it should have at most {MAX_LOGIT_BIASES} entries, not {len(value)}")
    if isinstance(value, dict):
        value = [
            [int(key) if _TOKEN_ID.fullmatch(key) else key, bias] for key, bias in value.items()
        ]
    return tuple(_parse_entry(pair) for pair in value)


def biases_by_token(
    entries: Sequence[BiasEntry], tokenizer: Tokenizer
) -> tuple[tuple[int, float], ...]:
    """Gives each token of a text that text's bias. The biases of one token add up."""
    totals: defaultdict[int, float] = defaultdict(float)
    for target, bias in entries:
        if isinstance(target, int):
            totals[target] += bias
            continue
        for token in tokenizer.encode(target, add_bos=False, parse_special=False):
            totals[token] += bias
    return tuple(totals.items())


def _parse_entry(pair: Any) -> BiasEntry:
    if not isinstance(pair, list) or len(pair) != 2:
        raise ValueError("each item must be a pair such as [15043, -1.5]")
    target, bias = pair
    is_text = isinstance(target, str) and len(target) <= _MAX_TEXT_CHARS
    if type(target) is not int and not is_text:
        raise ValueError(f"a token must be an id, or a text of up to {_MAX_TEXT_CHARS} characters")
    if bias is False:
        return target, -math.inf
    if type(bias) not in (int, float) or abs(bias) > _MAX_BIAS:
        raise ValueError(
            f"the bias of {target!r:.40} must be from -{_MAX_BIAS} to {_MAX_BIAS}, "
            "or false to ban it"
        )
    return target, float(bias)
