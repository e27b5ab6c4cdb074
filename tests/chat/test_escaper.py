"""Checks that the escaper's quick path lets through only what needs no escaping."""

import random

from ntx_gds.chat import escaper
from ntx_gds.chat.escaper import Escaper
from ntx_gds.tokenizer.special_tokens import BREAK

# These have a meaning in a regex's character class, or are surrogates.
SYMBOLS = "ab<>[]^-\\ \n▁\ud800\udc80"


def test_short_strings_are_escaped_as_long_ones_are(monkeypatch):
    rng = random.Random(0)
    num_broken = 0
    for _ in range(100):
        specials = frozenset("".join(rng.choices(SYMBOLS[:-2], k=2)) for _ in range(3))
        quick = Escaper(specials)
        with monkeypatch.context() as patch:
            patch.setattr(escaper, "_MAX_QUICK_CHARS", 0)
            thorough = Escaper(specials)
        for _ in range(30):
            text = "".join(rng.choices(SYMBOLS, k=rng.randrange(5)))
            escaped = quick.escape(text, free_text=True)
            assert escaped == thorough.escape(text, free_text=True)
            num_broken += BREAK in escaped
    assert num_broken > 100
