"""Saved expert counts follow the model's content, and those of version 1 are still read."""

import hashlib
import json

import numpy as np
import pytest

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.weights.experts.warm_start import read_counts, save_counts
from tests.support.file_changes import cp_p
from tests.support.tiny import write_tiny

COUNTS = np.array([[4.0, 0.0, 1.0, 2.5]])


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return write_tiny(tmp_path / "model.gguf", layers=1, experts=4)


def saved_counts(path):
    model = Decoder(open_gguf(path))
    return read_counts(model.file, model.expert_layers)


def test_counts_survive_a_rename_and_not_a_swap(path, tmp_path):
    model = Decoder(open_gguf(path))
    save_counts(model.file, model.expert_layers, COUNTS)
    renamed = path.rename(tmp_path / "renamed.gguf")
    renamed.touch()
    assert np.array_equal(saved_counts(renamed), COUNTS)

    cp_p(write_tiny(tmp_path / "other.gguf", layers=1, experts=4, seed=1), renamed)
    assert saved_counts(renamed) is None


def test_version_1_is_read_until_newer_counts_are_saved(path, tmp_path):
    model = Decoder(open_gguf(path))
    states = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns)]
    key = hashlib.sha256(repr(states).encode()).hexdigest()[:32]
    folder = tmp_path / "ntx-gds" / "experts"
    folder.mkdir(parents=True)
    saved = {"model": key, "counts": {model.expert_layers[0].name: COUNTS[0].tolist()}}
    (folder / f"{key}.v1.json").write_text(json.dumps(saved))
    assert np.array_equal(saved_counts(path), COUNTS)

    save_counts(model.file, model.expert_layers, 2 * COUNTS)
    assert np.array_equal(saved_counts(path), 2 * COUNTS)
