"""Reads a file's tokens and their roles, and corrects converters' mistakes as llama.cpp does."""

from dataclasses import dataclass

import numpy as np
from gguf import TokenType

from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.modelfile.header_reader import damaged

# Tokens of these types decode to nothing, and ordinary text never produces them.
CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPECIAL_TYPES = (*CONTROL_TYPES, TokenType.USER_DEFINED)

SUPPRESS_KEY = "tokenizer.ggml.suppress_tokens"
# Conversion lists a model's stop tokens here if there are more than GGUF has keys for.
STOP_IDS_KEY = "ntx_gds.stop_token_ids"
_OLLAMA_STOP_IDS_KEY = "tokenizer.ggml.eos_token_ids"

# These end the generation, whether or not the file says so.
_STOP_TOKENS = (
    "</s>",
    "<eos>",
    "[EOS]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[e~[",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 ends a turn with calls by opening their results.
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
)
# GLM ends its turn by opening the next. Early files name only one of these as a stop token.
_GLM_TURN_TOKENS = ("<|user|>", "<|observation|>")
_GEMMA_TURN_ENDS = ("<end_of_turn>", "<turn|>")
# These tokens take the fill-in-the-middle (FIM) roles for which the file names no id.
_FIM_TOKENS = {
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
_ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding", *_FIM_TOKENS)
# Code Llama's files have these names for three of the roles.
_ROLE_ALIASES = {"prefix": "fim_pre", "suffix": "fim_suf", "middle": "fim_mid"}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")

_HARMONY_HEADER_TOKENS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")
_HARMONY_END = "<|end|>"
# These stand inside the tags and the strings of tool calls: DeepSeek's, and then Gemma 4's.
_INNER_CALL_TOKENS = ("｜DSML｜", '<|"|>')


@dataclass(frozen=True)
class Vocabulary:
    """Holds a model's tokens, by id and by text."""

    texts: list[str]  # by id, spelled as in the file
    types: list[int]  # a TokenType for each id
    plain_ids: dict[str, int]  # what ordinary text may become, so without control tokens
    special_ids: dict[str, int]  # control, unknown and user-defined tokens, which match whole
    roles: dict[str, int]  # "bos", "eos" and so on, as in `tokenizer.ggml.bos_token_id`
    stop_ids: frozenset[int]
    suppressed_ids: frozenset[int]  # never to be sampled, though a prompt may hold them


def read_vocabulary(file: GGUFFile, default_roles: dict[str, int]) -> Vocabulary:
    """Reads the vocabulary. `default_roles` has the ids for roles that the file does not name."""
    texts = file.strings("tokenizer.ggml.tokens")
    if not texts:
        raise damaged(file.path, "tokenizer.ggml.tokens is empty")
    vocab_size = len(texts)
    ids = dict(zip(texts, range(vocab_size), strict=True))  # Of two equal tokens the last counts.
    ids.pop("", None)
    types = read_per_token_array(
        file, "tokenizer.ggml.token_type", vocab_size, TokenType.NORMAL
    ).copy()

    roles = _read_roles(file, default_roles, vocab_size)
    _mark_fim_tokens(ids, types, roles)
    stop_ids = _mark_stop_tokens(ids, types, roles)
    for key in (STOP_IDS_KEY, _OLLAMA_STOP_IDS_KEY):
        stop_ids.update(file.numbers(key, np.empty(0, int)).tolist())
    _mark_harmony_tokens(ids, types, stop_ids)
    # A grammar can end a value at these only if they are text, whatever the file calls them.
    types[[ids[text] for text in _INNER_CALL_TOKENS if text in ids]] = TokenType.USER_DEFINED

    special_ids = {}
    for token_id in np.flatnonzero(np.isin(types, _SPECIAL_TYPES)).tolist():
        if texts[token_id]:
            special_ids[texts[token_id]] = token_id
    for text, token_id in special_ids.items():
        if types[token_id] != TokenType.USER_DEFINED:
            del ids[text]

    return Vocabulary(
        texts=texts,
        types=types.tolist(),
        plain_ids=ids,
        special_ids=special_ids,
        roles=roles,
        stop_ids=frozenset(stop_ids),
        suppressed_ids=_read_suppressed_ids(file, vocab_size),
    )


def read_per_token_array(file: GGUFFile, key: str, vocab_size: int, default: float) -> np.ndarray:
    """Reads an array that has a value for each token. Without the key, all are `default`."""
    values = file.numbers(key, np.full(vocab_size, default))
    if len(values) < vocab_size:
        raise damaged(file.path, f"{key} has {len(values):,} entries for {vocab_size:,} tokens")
    return values[:vocab_size]


def _read_roles(file: GGUFFile, defaults: dict[str, int], vocab_size: int) -> dict[str, int]:
    """Reads the id for each role. An id outside the vocabulary, such as -1, counts as none."""
    roles = {role: token_id for role, token_id in defaults.items() if token_id < vocab_size}
    for name in (*_ROLES, *_ROLE_ALIASES):
        token_id = file.integer(f"tokenizer.ggml.{name}_token_id", -1)
        if 0 <= token_id < vocab_size:
            roles[_ROLE_ALIASES.get(name, name)] = token_id
    return roles


def _read_suppressed_ids(file: GGUFFile, vocab_size: int) -> frozenset[int]:
    """Reads the ids that must never be sampled. Those outside the vocabulary are passed over."""
    listed = file.numbers(SUPPRESS_KEY, np.empty(0, np.int32))
    if not np.issubdtype(listed.dtype, np.integer):
        raise damaged(file.path, f"{SUPPRESS_KEY} is not a list of token ids")
    ids = frozenset(token_id for token_id in listed.tolist() if 0 <= token_id < vocab_size)
    if len(ids) == vocab_size:
        raise damaged(file.path, f"{SUPPRESS_KEY} lists every token")
    return ids


def _mark_fim_tokens(ids: dict[str, int], types: np.ndarray, roles: dict[str, int]) -> None:
    """Gives each vacant FIM role to the first known token for it, which becomes a control token."""
    for role, texts in _FIM_TOKENS.items():
        candidates = [ids[text] for text in texts if text in ids]
        if candidates and role not in roles:
            roles[role] = candidates[0]
            types[candidates[0]] = TokenType.CONTROL


def _mark_stop_tokens(ids: dict[str, int], types: np.ndarray, roles: dict[str, int]) -> set[int]:
    """Makes control tokens of the well-known stop tokens. Returns every id that ends generation."""
    stop_texts = list(_STOP_TOKENS)
    is_glm = "[gMASK]" in ids and all(text in ids for text in _GLM_TURN_TOKENS)
    if is_glm:
        stop_texts += _GLM_TURN_TOKENS
    if _closes_html(ids, types, roles):
        stop_texts.remove("</s>")
    known_ids = [ids[text] for text in stop_texts if text in ids]
    types[known_ids] = TokenType.CONTROL

    named_ids = [roles[role] for role in _STOP_ROLES if role in roles]
    return set(known_ids + named_ids)


def _closes_html(ids: dict[str, int], types: np.ndarray, roles: dict[str, int]) -> bool:
    """Tells whether `</s>` is only an HTML tag to the model, as it is to Qwen and Gemma."""
    tag = ids.get("</s>")
    if tag is None or tag in roles.values():
        return False
    return types[tag] == TokenType.NORMAL or any(text in ids for text in _GEMMA_TURN_ENDS)


def _mark_harmony_tokens(ids: dict[str, int], types: np.ndarray, stop_ids: set[int]) -> None:
    """Makes the markers of Harmony and similar formats user-defined, as parsers must see them.

    In those formats `<|end|>` closes only one message of a turn, so it leaves `stop_ids`.
    """
    marker_ids = [ids[text] for text in _HARMONY_HEADER_TOKENS if text in ids]
    has_call = "<|call|>" in ids or "<|calls|>" in ids
    has_return = "<|return|>" in ids or "<|flush|>" in ids
    if _HARMONY_END in ids and has_call and has_return:
        stop_ids.discard(ids[_HARMONY_END])
        marker_ids.append(ids[_HARMONY_END])
    types[marker_ids] = TokenType.USER_DEFINED
