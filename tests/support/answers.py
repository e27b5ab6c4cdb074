"""Checks greedy answers against the CPU backend, token by token."""

from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.support.strict import assert_greedy

# The tests of structured output use this schema. It has few valid answers, and all are short.
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Lyon"]}, "large": {"type": "boolean"}},
    "required": ["city", "large"],
    "additionalProperties": False,
}


class Reference:
    """Checks answers with a model runner on the CPU backend, which must stay open meanwhile."""

    def __init__(self, runner):
        self._runner = runner
        self._tokenizer = load_tokenizer(runner.model.file)
        self._id_by_text = {}
        for token_id in range(self._tokenizer.vocab_size):
            text = self._tokenizer.piece(token_id).decode(errors="backslashreplace")
            self._id_by_text[text] = token_id

    def token_ids(self, token_texts):
        """Returns the ids of tokens, given as the OpenAI API spells them in its logprobs."""
        return [self._id_by_text[text] for text in token_texts]

    def assert_greedy(self, prompt, tokens, logprobs, length):
        """Asserts that the answer to the text `prompt` is `length` greedy tokens."""
        assert len(tokens) == length
        assert_greedy(self._runner, self._tokenizer.encode(prompt), tokens, logprobs)
