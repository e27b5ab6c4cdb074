"""Checks greedy answers against the CPU backend, token by token."""

from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.strict import assert_greedy

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


class Reference:
    """Judges answers with an engine on the CPU backend."""

    def __init__(self, runner):
        self._runner = runner
        self._tokenizer = load_tokenizer(runner.model.file)
        pieces = map(self._tokenizer.piece, range(self._tokenizer.vocab_size))
        self._ids = {
            piece.decode(errors="backslashreplace"): token for token, piece in enumerate(pieces)
        }

    def token_ids(self, names):
        """Returns the ids of tokens that the OpenAI API has named."""
        return [self._ids[name] for name in names]

    def assert_greedy(self, prompt, tokens, logprobs, length):
        """Asserts that the answer to the text `prompt` is `length` greedy tokens."""
        assert len(tokens) == length
        assert_greedy(self._runner, self._tokenizer.encode(prompt), tokens, logprobs)
