"""Turns a request's prompts into token ids that fit the model and its context."""

from collections.abc import Callable, Iterable

from ntx_gds.protocol.errors import RequestError
from ntx_gds.tokenizer.tokenizer import Tokenizer


class Prompts:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self.context = tokenizer, context
        self._longest_token = max(map(len, tokenizer.vocabulary.texts))

    def chat(self, guarded: str) -> list[int]:
        return self._encode(guarded, self._tokenizer.encode_with_breaks, "messages")

    def completion(self, prompt: str | list[int]) -> list[int]:
        """The client has formatted it, so special tokens in it are parsed."""
        if isinstance(prompt, str):
            return self._encode(prompt, self._tokenizer.encode, "prompt")
        self.check_ids(prompt, "prompt")
        return self._fitting(prompt, "prompt")

    def check_ids(self, tokens: Iterable[int], param: str) -> None:
        size = self._tokenizer.vocab_size
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(
                f"{param} has the token id {bad!s:.30}. Use ids from 0 to {size - 1}.", param=param
            )

    def _encode(self, text: str, encode: Callable[[str], list[int]], param: str) -> list[int]:
        if (
            at_least := len(text) // self._longest_token
        ) >= self.context:  # without minutes of tokenising
            raise self._too_long(f"at least {at_least}", param)
        return self._fitting(encode(text), param)

    def _fitting(self, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise RequestError("The prompt is empty. Give some text.", param=param)
        if len(tokens) >= self.context:
            raise self._too_long(str(len(tokens)), param)
        return tokens

    def _too_long(self, count: str, param: str) -> RequestError:
        return RequestError(
            f"The prompt has {count} tokens, which leaves no room for an answer: the maximum context length is "
            f"{self.context} tokens. Shorten the prompt, or start ntx-gds with a larger -c.",
            param=param,
            code="context_length_exceeded",
        )
