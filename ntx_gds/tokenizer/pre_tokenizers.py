"""How each value of `tokenizer.ggml.pre` cuts text into words before merging.

The patterns are Oniguruma's. Where llama.cpp departs from a model's own tokenizer, they follow llama.cpp.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    # Applied in turn; matches and the gaps between them both become words.
    # Every rule must end a word where `byte_bpe` divides long texts.
    patterns: tuple[str, ...]
    whole_words: bool = (
        False  # a word that is in the vocabulary is one token, whatever the merges say
    )
    adds_bos: bool = False  # when the file does not say


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(number: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(number: str, suffix: str = "") -> str:
    upper, lower = (
        r"[\p{L}\p{M}&&[^a-z]]",
        r"[\p{L}\p{M}&&[^A-Z]]",
    )  # llama.cpp knows the case of ASCII only
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DEEPSEEK_CJK = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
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
_KIMI = (  # llama.cpp's has no regard for case or marks
    rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+(?:{_CONTRACTION})?|"
    rf"{_THREE_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_BLOOM = r" ?[^\s()|.,!?\x{2026}\x{3001}\x{3002}\x{ff0c}\x{964}\x{6d4}\x{60c}]+"

_RULES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": PreTokenizer(
        (_GPT2,)
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(
        (_gpt4(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_gpt4(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_gpt4(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 hunyuan solar-open grok-2": PreTokenizer(
        (_gpt4(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_gpt4(_DIGIT, r"\p{L}\p{M}"),)),
    "tekken pixtral": PreTokenizer((_by_case(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        (_by_case(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)
    ),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
WORD_RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
