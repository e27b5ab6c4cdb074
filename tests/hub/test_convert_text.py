"""Conversion keeps a tokenizer's normalizer and suppressed tokens, or refuses them by name."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.hub.convert import convert as conversion
from ntx_gds.hub.convert import hf_vocab
from ntx_gds.hub.convert.convert import gguf_metadata
from ntx_gds.hub.convert.outdated import needs_conversion
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.file_sampling import read_file_sampling
from ntx_gds.tokenizer.tokenizer import load_tokenizer
from tests.hub.test_convert import converted, refusal
from tests.support.hf_models import TEXT, edit_json, save_model
from tests.support.tiny import write_tiny

DECOMPOSED = "<|im_start|>\u0338 " + normalizers.NFD().normalize_str(TEXT + "한글 \u212b")
NFC_AND_LOWERCASE = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for model_type in ("llama", "qwen2"):
        save_model(folder / model_type, model_type)
    return folder


@pytest.fixture
def source(originals, tmp_path, request):
    return shutil.copytree(originals / getattr(request, "param", "qwen2"), tmp_path / "source")


def metadata_with_window_as_context(*arguments):
    """Notes a Mistral's window as the releases did that could not apply it."""
    metadata = gguf_metadata(*arguments)
    window = metadata.pop("llama.attention.sliding_window", None)
    if window:
        metadata |= {"llama.context_length": window, "ntx_gds.sliding_window": window}
    return metadata


def version_1_metadata(*arguments):
    """Leaves out our own keys, of which version 1 has only the one for its version."""
    later_keys = ("ntx_gds.sliding_window", "ntx_gds.stop_token_ids")
    metadata = metadata_with_window_as_context(*arguments)
    return {key: value for key, value in metadata.items() if key not in later_keys}


@pytest.fixture
def convert_as_version_1(monkeypatch, tmp_path):
    """Gives a function that stores a conversion in the cache, as release 0.1.0 writes it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def convert(source):
        with monkeypatch.context() as patch:
            patch.setattr(conversion, "FORMAT_VERSION", 1)
            patch.setattr(hf_vocab, "text_rules_metadata", lambda folder, vocab_size: {})
            patch.setattr(conversion, "gguf_metadata", version_1_metadata)
            return resolve_model(str(source), Reporter())

    return convert


def set_normalizer(source, normalizer):
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.normalizer = normalizer
    tokenizer.save(str(source / "tokenizer.json"))
    return tokenizer


def save_with_byte_fallback(source, steps, pre_tokenizer=None):
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "é", "▁é"]
    vocab = {text: token_id for token_id, text in enumerate(texts)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "é")], unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence([*steps, *spaces])
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.save(str(source / "tokenizer.json"))
    return tokenizer


def assert_same_tokens(path, theirs, text=DECOMPOSED):
    assert load_tokenizer(open_gguf(path)).encode(text, add_bos=False) == theirs.encode(text).ids


@pytest.mark.parametrize("normalizer", [None, normalizers.NFC(), NFC_AND_LOWERCASE])
def test_a_converted_model_keeps_its_normalizer(source, normalizer):
    theirs = set_normalizer(source, normalizer)
    assert_same_tokens(converted(source).path, theirs)


def test_sentencepiece_keeps_its_normalizer(source):
    theirs = save_with_byte_fallback(source, [normalizers.NFC()])
    assert_same_tokens(converted(source).path, theirs, "e\u0301 a\u0301")


def test_steps_that_a_gguf_cannot_hold_are_named(source):
    set_normalizer(source, normalizers.NFKC())
    assert "NFKC" in refusal(source)
    save_with_byte_fallback(source, [normalizers.NFKC()])
    assert "NFKC" in refusal(source)
    save_with_byte_fallback(source, [], pre_tokenizers.Digits())
    assert "Digits" in refusal(source)


def test_ignore_merges_is_refused_only_where_it_matters(source):
    path = source / "tokenizer.json"
    model = json.loads(path.read_text())["model"] | {"ignore_merges": True}
    edit_json(path, model=model | {"merges": model["merges"][:-1]})
    assert "ignore_merges" in refusal(source)
    edit_json(path, model=model)
    assert_same_tokens(converted(source).path, Tokenizer.from_file(str(path)))


@pytest.mark.parametrize("setting", [{"is_causal": False}, {"use_bidirectional_attention": True}])
def test_bidirectional_attention_is_refused(source, setting):
    edit_json(source / "config.json", **setting)
    assert next(iter(setting)) in refusal(source)


def test_recommended_sampling_is_kept_and_a_value_of_the_wrong_type_is_left_out(source):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 1, "repetition_penalty": 1.05}
    edit_json(source / "generation_config.json", min_p="low", **settings)
    assert read_file_sampling(converted(source).metadata, {}, Reporter()) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 1.0,
        "repeat_penalty": 1.05,
    }


def test_suppressed_tokens_are_kept(source):
    edit_json(source / "generation_config.json", suppress_tokens="all")
    assert "suppress_tokens" in refusal(source)
    edit_json(source / "generation_config.json", suppress_tokens=[7, 5, 10**12])
    assert load_tokenizer(converted(source)).suppressed_ids == {5, 7}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_convert_alike(source, encoding):
    expected = converted(source).path.read_bytes()
    for path in [*source.glob("*.json"), source / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert converted(source).path.read_bytes() == expected


def test_a_qwen_of_version_1_gets_its_nfc_without_being_touched(source, convert_as_version_1):
    theirs = set_normalizer(source, normalizers.NFC())
    path = convert_as_version_1(source)
    stored = path.read_bytes()
    assert resolve_model(str(source), Reporter()).read_bytes() == stored
    shutil.rmtree(source)
    assert_same_tokens(path, theirs)


def test_every_stop_token_is_kept(source):
    edit_json(source / "generation_config.json", eos_token_id=[40, 41, 42, 43])
    assert load_tokenizer(converted(source)).stop_ids >= {40, 41, 42, 43}


def test_a_template_file_overrides_the_configs_as_in_transformers(source):
    edit_json(source / "tokenizer_config.json", chat_template="{{ 'an older template' }}")
    expected = AutoTokenizer.from_pretrained(source).chat_template
    assert "older" not in expected
    assert converted(source).metadata["tokenizer.chat_template"] == expected


def test_an_earlier_conversion_of_a_qwen_runs_only_within_its_window(tmp_path):
    earlier_keys = {"qwen2.context_length": 512, "ntx_gds.sliding_window": 512}
    path = str(write_tiny(tmp_path / "m.gguf", arch="qwen2", layers=1, metadata=earlier_keys))
    assert Runtime(Settings(model=path), Reporter()).max_context == 512
    assert Runtime(Settings(model=path, context=512), Reporter()).max_context == 512
    with pytest.raises(NtxError, match="sliding_window of 512 .* Use -c 512, or delete"):
        Runtime(Settings(model=path, context=513), Reporter())


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_an_earlier_conversion_of_a_mistral_is_kept_and_slides(source, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    edit_json(source / "config.json", model_type="mistral", sliding_window=512)
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "gguf_metadata", metadata_with_window_as_context)
        path = resolve_model(str(source), Reporter())
    stored = path.read_bytes()
    (source / "config.json").touch()
    assert resolve_model(str(source), Reporter()).read_bytes() == stored

    runtime = Runtime(Settings(model=str(path), context=1000), Reporter())
    assert Runtime(Settings(model=str(path)), Reporter()).max_context == 32_768
    assert {cache.window for cache in runtime.model.caches} == {512}


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_version_1_is_kept_where_it_is_right(source, convert_as_version_1):
    path = convert_as_version_1(source)
    assert not needs_conversion(source, path)
    assert_same_tokens(path, set_normalizer(source, None))


@pytest.mark.parametrize(
    ("source", "normalizer"), [("llama", normalizers.NFC()), ("qwen2", None)], indirect=["source"]
)
def test_version_1_is_converted_again_where_its_source_shows_it_wrong(
    source, normalizer, convert_as_version_1
):
    theirs = set_normalizer(source, normalizer)
    convert_as_version_1(source)
    path = resolve_model(str(source), Reporter())
    assert_same_tokens(path, theirs)
    assert not needs_conversion(source, path)


@pytest.mark.parametrize("source", ["llama"], indirect=True)
def test_version_1_is_kept_without_its_window_and_stop_tokens(source, convert_as_version_1):
    edit_json(source / "config.json", model_type="mistral", sliding_window=512)
    edit_json(source / "generation_config.json", eos_token_id=[40, 41, 42, 43])
    path = convert_as_version_1(source)
    stored = path.read_bytes()
    for record in path.parent.glob(".*.json"):  # Version 1 of the cache has no records.
        record.unlink()
    assert resolve_model(str(source), Reporter()).read_bytes() == stored


def test_version_1_of_a_source_that_is_refused_stays_on_disk(source, convert_as_version_1):
    path = convert_as_version_1(source)
    edit_json(source / "config.json", is_causal=False)
    with pytest.raises(NtxError, match="is_causal"):
        needs_conversion(source, path)
    assert path.exists()
