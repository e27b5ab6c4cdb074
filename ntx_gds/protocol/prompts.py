"""This module turns a request's prompts into token ids that fit the model and its context."""

from collections.abc import Callable, Iterable

from ntx_gds.protocol.errors import RequestError
from ntx_gds.tokenizer.tokenizer import Tokenizer


class PromptEncoder:
    """Tokenizes prompts. It refuses one that is empty, or that leaves no context for an answer."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.context = context
        self._tokenizer = tokenizer
        self._max_token_chars = max(map(len, tokenizer.vocabulary.texts))

    def encode_chat(self, text: str) -> list[int]:
        """Tokenizes a rendered chat, in which only the template's own text makes control tokens."""
        return self._encode(text, self._tokenizer.encode_with_breaks, "messages")

    def encode_completion(self, prompt: str | list[int]) -> list[int]:
        """Tokenizes a raw prompt. The client has formatted it, so its special tokens are parsed."""
        if isinstance(prompt, str):
            return self._encode(prompt, self._tokenizer.encode, "prompt")
        self.check_token_ids(prompt, "prompt")
        self._check_length(prompt, "prompt")
        return prompt

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        """Refuses ids outside the vocabulary. `param` names the request's field that holds them."""
        vocab_size = self._tokenizer.vocab_size
        for token in token_ids:
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"{param} has the token id {token!s:.30}. Use ids from 0 to {vocab_size - 1}.",
                    param=param,
                )

    def _encode(self, text: str, encode: Callable[[str], list[int]], param: str) -> list[int]:
        # This bound refuses a huge text without minutes of tokenizing.
        min_tokens = len(text) // self._max_token_chars
        if min_tokens >= self.context:
            raise self._too_long_error(f"at least {min_tokens}", param)
        token_ids = encode(text)
        self._check_length(token_ids, param)
        return token_ids

    def _check_length(self, token_ids: list[int], param: str) -> None:
        if not token_ids:
            raise RequestError("The prompt is empty. Give some text.", param=param)
        if len(token_ids) >= self.context:
            raise self._too_long_error(str(len(token_ids)), param)

    def _too_long_error(self, num_tokens: str, param: str) -> RequestError:
        return RequestError(
            f"The prompt has {num_tokens} tokens, which leaves no room for an answer: "
            f"the maximum context length is {self.context} tokens. "
            "Shorten the prompt, or start ntx-gds with a larger -c.",
            param=param,
            code="context_length_exceeded",
        )
