"""This module turns a request's prompts into token ids that fit the model and its context."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ntx_gds.protocol.errors import ContextOverflowError, RequestError
from ntx_gds.tokenizer.context_limit import ContextLimit, PromptTooLongError
from ntx_gds.tokenizer.tokenizer import Tokenizer


class PromptEncoder:
    """Tokenizes the prompts of one request.

    It refuses one that is empty, or that leaves no context for an answer.
    """

    def __init__(self, tokenizer: Tokenizer, limit: ContextLimit) -> None:
        self.limit = limit
        self._tokenizer = tokenizer

    def encode_chat(self, text: str) -> list[int]:
        """Tokenizes a rendered chat, in which only the template's own text makes control tokens."""
        with self.refusing_long_prompts("messages"):
            token_ids = self._tokenizer.encode_with_breaks(text, self.limit)
        _check_not_empty(token_ids, "messages")
        return token_ids

    def count_chat(self, text: str) -> int:
        """Counts a rendered chat's tokens. It may exceed the context, up to `limit.max_counted`."""
        try:
            return len(self.encode_chat(text))
        except ContextOverflowError as error:
            if not error.is_exact:
                raise
            return error.num_tokens

    def encode_completion(self, prompt: str | list[int]) -> list[int]:
        """Tokenizes a raw prompt. The client has formatted it, so its special tokens are parsed."""
        with self.refusing_long_prompts("prompt"):
            if isinstance(prompt, str):
                token_ids = self._tokenizer.encode_prompt(prompt, limit=self.limit)
            else:
                token_ids = prompt
                self.limit.check(len(token_ids))
                self.check_token_ids(token_ids, "prompt")
        _check_not_empty(token_ids, "prompt")
        return token_ids

    def encode_completions(self, prompts: list[str | list[int]]) -> list[list[int]]:
        """Tokenizes raw prompts. The longest go first, since one refusal ends the request."""
        longest_first = sorted(enumerate(prompts), key=lambda item: len(item[1]), reverse=True)
        by_index = {index: self.encode_completion(prompt) for index, prompt in longest_first}
        return [by_index[index] for index in range(len(prompts))]

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        """Refuses ids outside the vocabulary. `param` names the request's field that holds them."""
        vocab_size = self._tokenizer.vocab_size
        for token in token_ids:
            if not 0 <= token < vocab_size:
                raise RequestError(
                    f"{param} has the token id {token!s:.30}. Use ids from 0 to {vocab_size - 1}.",
                    param=param,
                )

    @contextmanager
    def refusing_long_prompts(self, param: str) -> Iterator[None]:
        """Turns a PromptTooLongError into the refusal that clients know. It blames `param`."""
        try:
            yield
        except PromptTooLongError as error:
            raise ContextOverflowError(error, self.limit.context, param) from None


def _check_not_empty(token_ids: list[int], param: str) -> None:
    if not token_ids:
        raise RequestError("The prompt is empty. Give some text.", param=param)
