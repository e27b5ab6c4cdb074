"""Whether a draft model and its target mean the same by each token id."""

import re

from gguf import TokenType

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.tokenizer.vocabulary import per_token

# Places that no text uses. Releases of one family differ in how many they have, and in which they have given a use.
_PLACEHOLDER = re.compile(
    r"\[PAD\d+]|<\|reserved_(special_token_)?\d+\|>|\[control_\d+]|<SPECIAL_\d+>|"
)


def check_same_tokens(target: GGUFFile, draft: GGUFFile) -> None:
    ours, theirs = _used_tokens(target), _used_tokens(draft)
    remedy = "Use a draft from the same family, or --draft self."
    for token, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own and other and own != other:
            raise NtxError(
                f"The draft {draft.path} has other token ids than the model: "
                f"{token} is {other!r:.40} there, and {own!r:.40} in the model. {remedy}"
            )
    if any(theirs[len(ours) :]) or any(ours[len(theirs) :]):
        raise NtxError(
            f"The draft {draft.path} has {len(theirs):,} tokens and the model {len(ours):,}, "
            f"and the difference is not padding. {remedy}"
        )


def _used_tokens(file: GGUFFile) -> list[str | None]:
    texts = file.strings("tokenizer.ggml.tokens")
    unused = (
        per_token(file, "tokenizer.ggml.token_type", len(texts), TokenType.NORMAL)
        == TokenType.UNUSED
    ).tolist()
    return [
        None if spare or _PLACEHOLDER.fullmatch(text) else text
        for text, spare in zip(texts, unused, strict=True)
    ]
