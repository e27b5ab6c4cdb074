"""Finds the stored conversions that would compute something else than their source."""

from pathlib import Path

from ntx_gds.hub.convert.convert import FORMAT_KEY, FORMAT_VERSION
from ntx_gds.hub.convert.hf_config import read_config
from ntx_gds.hub.convert.hf_vocab import text_rules_metadata
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer.normalizer import LOWERCASE_KEY, NFC_KEY, uses_nfc
from ntx_gds.tokenizer.vocabulary import SUPPRESS_KEY


def needs_conversion(source: Path, out: Path) -> bool:
    """Tells whether the folder `source` must be converted, or `out` already does what it says.

    Version 1 of the format holds no normalizer and no suppressed tokens. Most models have neither,
    and the tokenizer infers Qwen's NFC, so nearly all such files are kept. If the source has a
    setting that conversion refuses, this refuses it too.
    """
    if not out.exists():
        return True
    stored = open_gguf(out)
    if stored.integer(FORMAT_KEY, FORMAT_VERSION) >= FORMAT_VERSION:
        return False

    config = read_config(source)
    wanted = text_rules_metadata(source, config.vocab_size)
    has_right_nfc = uses_nfc(stored) == (NFC_KEY in wanted)
    return not has_right_nfc or LOWERCASE_KEY in wanted or SUPPRESS_KEY in wanted
