"""Expert counts are saved during a run, and follow the model's content, even from version 1."""

import hashlib
import json
from contextlib import closing

import numpy as np
import pytest

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.weights.experts import warm_start
from ntx_gds.weights.experts.warm_start import CountSaver, read_counts, save_counts
from tests.support.disk_tier import BACKENDS, N_EXPERT, N_LAYER
from tests.support.file_changes import cp_p
from tests.support.scripted_routing import load_scripted
from tests.support.server import wait_until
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


def test_counts_are_saved_whenever_they_have_changed_and_only_then(path, monkeypatch):
    model = Decoder(open_gguf(path))
    monkeypatch.setattr(warm_start, "SAVE_INTERVAL_S", 0.001)
    saves = []
    monkeypatch.setattr(warm_start, "save_counts", lambda file, stacks, new: saves.append(new))
    counts = COUNTS
    looks = []

    def get_counts():
        looks.append(counts)
        return counts

    def let_it_look():
        looks.clear()
        wait_until(lambda: len(looks) > 3)

    with closing(CountSaver(model.file, model.expert_layers, get_counts)):
        let_it_look()
        assert not saves
        counts = 2 * COUNTS
        let_it_look()
    assert np.array_equal(saves, [2 * COUNTS])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_saver_sees_the_kernels_counts_and_leaves_them_the_cache(disk_moe, backend):
    expected = np.zeros((N_LAYER, N_EXPERT))
    expected[0, [3, 9]] = 1
    expected[2, [3, 15]] = 1
    with load_scripted(disk_moe, backend) as routing:
        experts = routing.runner._experts
        routing.run({0: [[3, 9]], 2: [[15, 3]]})
        assert experts.recent_counts() == pytest.approx(expected, abs=1e-5)
        assert experts._device_cache.passes == 1
        assert np.array_equal(experts.recent_counts(), experts.counts())
