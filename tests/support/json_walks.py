"""These helpers try texts on a schema's grammar, and draw random JSON from it."""

import json

import numpy as np

_CLOSERS = list(b'"]}')


class JsonGrammar:
    """Wraps a matcher for a byte-level vocabulary, in which each byte is its own token."""

    def __init__(self, matcher, tokenizer):
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._eos = tokenizer.vocabulary.roles["eos"]

    def accepts_text(self, text):
        matcher = self._matcher.fresh()
        tokens = [*self._tokenizer.encode(text, add_bos=False), self._eos]
        for token in tokens:
            if not matcher.allowed()[token]:
                return False
            if token != self._eos:
                matcher.push(token)
        return True

    def accepts(self, value):
        return self.accepts_text(json.dumps(value))

    def draw(self, seed):
        """Returns a random value. The longer its text gets, the likelier it is to close."""
        rng = np.random.default_rng(seed)
        matcher = self._matcher.fresh()
        text = b""
        while True:
            allowed = matcher.allowed()
            weights = allowed.astype(float)
            weights[list(b"{,:")] *= 20
            weights[_CLOSERS] *= 20 + len(text)
            weights[self._eos] *= 1000
            token = int(rng.choice(len(weights), p=weights / weights.sum()))
            if token == self._eos:
                return json.loads(text)
            matcher.push(token)
            text += self._tokenizer.piece(token)
