"""A pre-tokenizer splits text into words before BPE. `tokenizer.ggml.pre` names a model's.

The patterns are in Oniguruma's syntax. Where llama.cpp departs from a model's own tokenizer, they
follow llama.cpp.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """Holds the patterns of a pre-tokenizer, and the settings that llama.cpp ties to its name."""

    # These are applied in turn. The matches and the gaps between them both become words.
    # They must end a word wherever `byte_bpe` cuts a long text into chunks.
    patterns: tuple[str, ...]
    # A word that is in the vocabulary is one token, whatever the merges say.
    ignore_merges: bool = False
    # This is the default for a file without `tokenizer.ggml.add_bos_token`.
    adds_bos: bool = False


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_DIGITS = r"\p{N}+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4_pattern(number: str, letter: str = r"\p{L}") -> str:
    """Returns GPT-4's pattern, with the given ideas of a number and of a letter."""
    word = f"{_WORD_PREFIX}[{letter}]+"
    symbols = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{word}|{number}|{symbols}|{_SPACES}"


def _gpt4o_pattern(number: str, word_suffix: str = "") -> str:
    """Returns GPT-4o's pattern, which also ends a word where lower case turns to upper case."""
    # llama.cpp knows the case of ASCII letters only.
    upper = r"[\p{L}\p{M}&&[^a-z]]"
    lower = r"[\p{L}\p{M}&&[^A-Z]]"
    lower_word = f"{_WORD_PREFIX}{upper}*{lower}+{word_suffix}"
    upper_word = f"{_WORD_PREFIX}{upper}+{lower}*{word_suffix}"
    symbols = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
    return f"{lower_word}|{upper_word}|{number}|{symbols}|{_SPACES}"


_DEEPSEEK_CJK = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
# DeepSeek lists the cased letters by range, and leaves these out.
_DEEPSEEK_UNLISTED = (
    r"\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}\x{2d00}-\x{2d2d}\x{a790}-\x{ab68}"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_UNLISTED}]]+",
    r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3001}\x{3002}]+",
    r"(?<!\s)\s++\z",
    _DEEPSEEK_CJK,
    _DIGITS,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_HAN = (
    r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}"
    r"\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}\x{2f800}-\x{2fa1f}"
)
# llama.cpp's version of Kimi's pattern ignores case and combining marks.
_KIMI = (
    rf"[{_HAN}]+|{_WORD_PREFIX}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?|"
    rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_BLOOM = r" ?[^\s()|.,!?\x{2026}\x{3001}\x{3002}\x{ff0c}\x{964}\x{6d4}\x{60c}]+"
_LLAMA3 = _gpt4_pattern(_THREE_DIGITS)
_QWEN2 = _gpt4_pattern(_DIGIT)
_QWEN35 = _gpt4_pattern(_DIGIT, letter=r"\p{L}\p{M}")
_TEKKEN = _gpt4o_pattern(_DIGIT)
_GPT4O = _gpt4o_pattern(_THREE_DIGITS, word_suffix=f"(?:{_CONTRACTION})?")

# A key lists all the names of a pre-tokenizer, with spaces between them.
_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": (
        PreTokenizer((_LLAMA3,), ignore_merges=True, adds_bos=True)
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan solar-open grok-2": (
        PreTokenizer((_QWEN2,))
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "tekken pixtral": PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_GPT4O,)),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer for names, pre_tokenizer in _BY_NAMES.items() for name in names.split()
}
