"""The normalizer rewrites text before it is split into words, as `tokenizer.ggml.normalizer.*` ask.

Its steps come from the library that the model's own tokenizer uses, with the same Unicode tables.
"""

import re

from tokenizers import normalizers

from ntx_gds.modelfile.gguf_file import GGUFFile

NFC_KEY = "tokenizer.ggml.normalizer.nfc"
LOWERCASE_KEY = "tokenizer.ggml.normalizer.lowercase"
_STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"

# The library takes only valid Unicode, and needs tens of bytes for each character. So it gets a
# text in chunks, which leave out escaped bytes. A chunk ends before an ASCII character or a CJK
# ideograph, because those never combine with what precedes them.
_CHUNK = re.compile("[^\ud800-\udfff]{1,4096}[^\ud800-\udfff\0-\x7f\u4e00-\u9fff]*")

_QWEN_END_OF_TEXT_ID = 151_643


class Normalizer:
    """Applies the steps that the file asks for. Most files ask for none."""

    def __init__(self, file: GGUFFile) -> None:
        # A GGUF does not record the order of the steps. This is the usual one.
        steps: list[normalizers.Normalizer] = []
        if file.flag(_STRIP_ACCENTS_KEY, False):
            steps += [normalizers.NFD(), normalizers.StripAccents()]
        if uses_nfc(file):
            steps.append(normalizers.NFC())
        self._lowercases = file.flag(LOWERCASE_KEY, False)
        if self._lowercases:
            steps.append(normalizers.Lowercase())
        self._steps = normalizers.Sequence(steps)
        self._has_steps = bool(steps)

    def normalize(self, text: str) -> str:
        """Returns the normal form of the text. Surrogate escapes stay as they are."""
        if not self._has_steps:
            return text
        return _CHUNK.sub(self._normalize_chunk, text)

    def _normalize_chunk(self, match: re.Match[str]) -> str:
        chunk = match[0]
        if chunk.isascii() and not self._lowercases:  # The other steps leave ASCII as it is.
            return chunk
        normal_form: str = self._steps.normalize_str(chunk)
        return normal_form


def uses_nfc(file: GGUFFile) -> bool:
    """Tells whether the model's own tokenizer composes text to NFC, as far as the file shows."""
    return file.flag(NFC_KEY, _is_qwen_converted_without_key(file))


def _is_qwen_converted_without_key(file: GGUFFile) -> bool:
    """Recognises Qwen's tokenizer, which always has NFC, in version 1 of our converted format.

    That version has no key for it, and the source may be gone. Any other file is taken at its word.
    """
    if file.integer("ntx_gds.conversion_version", 0) != 1:
        return False
    if file.string("tokenizer.ggml.pre", "") != "qwen2":
        return False
    if file.string("general.architecture", "").startswith("qwen"):
        return True
    # Models of other architectures borrow Qwen's vocabulary too.
    tokens = file.strings("tokenizer.ggml.tokens")
    return len(tokens) > _QWEN_END_OF_TEXT_ID and tokens[_QWEN_END_OF_TEXT_ID] == "<|endoftext|>"
