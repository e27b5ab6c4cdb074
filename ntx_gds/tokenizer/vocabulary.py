"""A file's tokens and their roles, with the corrections that llama.cpp makes to what converters wrote."""

from dataclasses import dataclass

import numpy as np
from gguf import TokenType

from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.modelfile.header_reader import damaged

HIDDEN_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)

_END_TEXTS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *(
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|end|>",
        "<EOT>",
        "_<EOT>",
        "[EOT]",
        "[e~[",
    ),
    *(
        "<end_of_turn>",
        "<end_of_utterance>",
        "<turn|>",
        "<|return|>",
        "<|call|>",
        "<|calls|>",
        "<|flush|>",
    ),
)
_GLM_TURNS = (
    "<|user|>",
    "<|observation|>",
)  # GLM ends its turn by opening the next; early files name only one
# Fill-in-the-middle roles, and the texts that take them when the file names no id.
_FILL_TEXTS = {
    "fim_pre": (
        "<|fim_prefix|>",
        "<fim-prefix>",
        "<fim_prefix>",
        "<｜fim▁begin｜>",
        "<PRE>",
        "▁<PRE>",
        "<|code_prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>",
        "<fim-suffix>",
        "<fim_suffix>",
        "<｜fim▁hole｜>",
        "<SUF>",
        "▁<SUF>",
        "<|code_suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>",
        "<fim-middle>",
        "<fim_middle>",
        "<｜fim▁end｜>",
        "<MID>",
        "▁<MID>",
        "<|code_middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", *_FILL_TEXTS)
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_CHANNEL_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]
    types: list[int]  # a TokenType for each id
    plain_ids: dict[str, int]  # what ordinary text may become: no control tokens
    special_ids: dict[str, int]  # control, unknown and user-defined tokens, which are matched whole
    roles: dict[str, int]  # "bos", "eos" and so on, as in `tokenizer.ggml.bos_token_id`
    stop_ids: frozenset[int]


def read_vocabulary(file: GGUFFile, default_roles: dict[str, int]) -> Vocabulary:
    texts = file.strings("tokenizer.ggml.tokens")
    if not texts:
        raise damaged(file.path, "tokenizer.ggml.tokens is empty")
    ids = dict(zip(texts, range(len(texts)), strict=True))
    ids.pop("", None)
    types = per_token(file, "tokenizer.ggml.token_type", len(texts), TokenType.NORMAL).copy()
    roles = _read_roles(file, default_roles, len(texts))
    _find_fill_tokens(ids, types, roles)
    stop_ids = _find_stop_tokens(ids, types, roles)

    specials = np.flatnonzero(np.isin(types, (*HIDDEN_TYPES, TokenType.USER_DEFINED))).tolist()
    special_ids = {texts[token]: token for token in specials if texts[token]}
    for text, token in special_ids.items():
        if types[token] != TokenType.USER_DEFINED:
            del ids[text]
    return Vocabulary(texts, types.tolist(), ids, special_ids, roles, stop_ids)


def per_token(file: GGUFFile, key: str, count: int, default: float) -> np.ndarray:
    values = file.numbers(key, np.full(count, default))
    if len(values) < count:
        raise damaged(file.path, f"{key} has {len(values):,} entries for {count:,} tokens")
    return values[:count]


def _read_roles(file: GGUFFile, defaults: dict[str, int], count: int) -> dict[str, int]:
    """An id outside the vocabulary counts as none: converters write -1 for that."""
    stated = {role: file.integer(f"tokenizer.ggml.{role}_token_id", -1) for role in _ROLES}
    return {
        role: token
        for roles in (defaults, stated)
        for role, token in roles.items()
        if 0 <= token < count
    }


def _find_fill_tokens(ids: dict[str, int], types: np.ndarray, roles: dict[str, int]) -> None:
    for role, texts in _FILL_TEXTS.items():
        if role not in roles and (found := [ids[text] for text in texts if text in ids]):
            roles[role] = found[0]
            types[found[0]] = TokenType.CONTROL


def _find_stop_tokens(
    ids: dict[str, int], types: np.ndarray, roles: dict[str, int]
) -> frozenset[int]:
    next_turns = _GLM_TURNS if ids.keys() >= {"[gMASK]", *_GLM_TURNS} else ()
    ends = [ids[text] for text in (*_END_TEXTS, *next_turns) if text in ids]
    types[ends] = TokenType.CONTROL
    stops = {*ends, *(roles[role] for role in _STOP_ROLES if role in roles)}
    # In channel formats such as gpt-oss's, <|end|> closes one message of a turn, and the markers must be seen.
    shown = [ids[text] for text in _CHANNEL_TEXTS if text in ids]
    if (
        "<|end|>" in ids
        and ids.keys() & {"<|call|>", "<|calls|>"}
        and ids.keys() & {"<|return|>", "<|flush|>"}
    ):
        stops.discard(ids["<|end|>"])
        shown.append(ids["<|end|>"])
    types[shown] = TokenType.USER_DEFINED
    return frozenset(stops)
