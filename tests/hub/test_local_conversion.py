"""A local folder's conversion is kept for as long as the folder's content is the same."""

import hashlib
import shutil

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert import convert as conversion
from ntx_gds.hub.convert.hf_files import METADATA_FILES, WEIGHTS
from ntx_gds.hub.convert.safetensors import open_safetensors
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.report import Reporter
from tests.support.file_changes import HARMLESS, flip_bit, let_clock_tick, mv_copy, overwrite
from tests.support.hf_models import save_model
from tests.support.recorder import Recorder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_model(folder, intermediate_size=1024)
    return folder


@pytest.fixture
def source(original, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return shutil.copytree(original, tmp_path / "source")


def resolve(source):
    """Returns the GGUF, and what it took to get it: "converted", "compared" or "nothing"."""
    reporter = Recorder()
    gguf = resolve_model(str(source), reporter)
    if "Quantising" in reporter.text:
        return gguf, "converted"
    return gguf, "compared" if reporter.bars else "nothing"


def fresh_conversion(source):
    out = source.with_name("fresh.gguf")
    conversion.convert(source, out, "Q8_0", Reporter())
    return out.read_bytes()


def store_as_version_1(source):
    """Puts a conversion where release 0.1.0 puts it, with no record."""

    def digest(value):
        return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]

    paths = [source / name for name in (*METADATA_FILES, WEIGHTS) if (source / name).exists()]
    states = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    folder = source.with_name("cache") / "ntx-gds/models/v1/local" / digest(source.resolve())
    folder.mkdir(parents=True)
    out = folder / f"Q8_0-{digest(states)}.gguf"
    let_clock_tick()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "FORMAT_VERSION", 1)
        conversion.convert(source, out, "Q8_0", Reporter())
    return out


def store_today(source):
    gguf, _ = resolve(source)
    return gguf


def change_weight(source, row):
    """Changes one weight by far more than Q8_0 rounds. The file keeps its size and mtime."""
    tensor = open_safetensors(source / WEIGHTS)["model.layers.1.mlp.up_proj.weight"]
    row_bytes = 4 * tensor.shape[1]
    flip_bit(source / WEIGHTS, tensor.offset + row * row_bytes + 3)


def change_config(source):
    config = source / "config.json"
    overwrite(config, config.read_bytes().index(b"2048"), b"1024")


CHANGES = {
    "a sampled weight": lambda source: change_weight(source, row=0),
    "another weight": lambda source: change_weight(source, row=300),
    "the config": change_config,
}


@pytest.mark.parametrize("store", [store_today, store_as_version_1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_keeps_sizes_and_times_is_converted(source, store, change):
    stale = store(source)
    stale_bytes = stale.read_bytes()
    CHANGES[change](source)
    gguf, _ = resolve(source)
    assert gguf.read_bytes() == fresh_conversion(source) != stale_bytes
    assert list(gguf.parent.glob("*.gguf")) == [gguf]


def test_an_older_folder_that_is_moved_into_place_is_converted(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    change_weight(other, row=0)
    store_as_version_1(source)
    shutil.rmtree(source)
    other.rename(source)
    gguf, _ = resolve(source)
    assert gguf.read_bytes() == fresh_conversion(source)


@pytest.mark.parametrize("store", [store_today, store_as_version_1])
@pytest.mark.parametrize("change", [HARMLESS["touch"], HARMLESS["chmod"], lambda p: mv_copy(p, p)])
def test_the_same_content_is_compared_once_and_not_converted(source, store, change):
    gguf = store(source)
    change(source / WEIGHTS)
    assert resolve(source) == (gguf, "compared")
    assert resolve(source) == (gguf, "nothing")


def test_an_untouched_source_of_version_1_needs_only_its_samples(source):
    gguf = store_as_version_1(source)
    assert resolve(source) == (gguf, "nothing")


def test_a_renamed_folder_keeps_its_conversion(source, tmp_path):
    gguf = store_today(source)
    assert resolve(source.rename(tmp_path / "renamed")) == (gguf, "nothing")


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"gguf": "../x", "state": 1}'])
def test_a_damaged_record_means_comparing_again(source, damage):
    gguf = store_today(source)
    [record] = gguf.parent.glob(".*.json")
    record.write_bytes(damage)
    assert resolve(source) == (gguf, "compared")


def test_a_source_that_changes_during_its_conversion_is_refused(source, tmp_path, monkeypatch):
    def convert_then_change(*arguments):
        conversion.convert(*arguments)
        change_weight(source, row=300)

    monkeypatch.setattr("ntx_gds.hub.local_conversion.convert", convert_then_change)
    with pytest.raises(NtxError, match="changed while it was being converted"):
        resolve(source)
    assert not list((tmp_path / "cache").rglob("*.gguf"))
