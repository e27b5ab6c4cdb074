"""`--draft auto` uses a file's multi-token prediction layer, while that is quicker."""

import shutil

import numpy as np
import pytest

from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.runner.batch import Batch
from ntx_gds.runtime import Runtime
from ntx_gds.sizes import MIB
from ntx_gds.speculative.config import SpeculativeConfig
from ntx_gds.speculative.tree_sizing import TreeSizer
from tests.support import flash_next
from tests.support.architecture_models import MTP_ARCHITECTURES
from tests.support.architectures import SHAPES, write
from tests.support.backends import GPU, load, make_backend, random_tokens
from tests.support.deferred import ReplayingBackend
from tests.support.draft_spies import record_draft_logits
from tests.support.recorder import Recorder
from tests.support.requests import assert_same_answers, finish, make_requests

PROMPT = random_tokens(70)


def runtime_for(path, draft="auto", backend="cpu", **settings):
    if backend == "gpu":
        with make_backend("gpu"):  # This skips the test on a machine that has none.
            backend = "cuda"
    settings = Settings(model=str(path), draft=draft, context=256, backend=backend, **settings)
    return Runtime(settings, Recorder())


def answer(runtime, prompt_cache=None, max_tokens=12):
    requests = make_requests(runtime.model.file.path, [PROMPT], max_tokens)
    requests[0].stop_ids = frozenset()
    with runtime.engine(InteractiveWorkload(2), prompt_cache) as engine:
        return finish(engine, requests)


@pytest.mark.parametrize("name", MTP_ARCHITECTURES)
def test_it_drafts_and_shares_the_prompt_cache_of_a_run_without_drafts(
    steady_file_of, tmp_path, monkeypatch, name
):
    path = steady_file_of(name)
    cache = DiskCacheConfig(tmp_path, 16 * MIB)
    drafts = record_draft_logits(monkeypatch)
    plain = answer(runtime_for(path, "none"), cache)
    assert not drafts

    drafted = answer(runtime_for(path), cache)
    assert drafts
    assert all(np.isfinite(draft.top_logits.logits).all() for draft in drafts)
    assert drafted[0].cached_tokens >= 48
    assert_same_answers(drafted, plain)


@pytest.mark.parametrize("backend", ["cpu", GPU])
def test_a_pause_in_drafting_leaves_no_gap_in_its_kv(steady_file_of, monkeypatch, backend):
    """The two runs differ only in whether the paused passes ran the whole layer."""
    path = steady_file_of("qwen35moe")
    drafts = record_draft_logits(monkeypatch)

    def first_draft_after_a_pause(*, runs_whole_layer):
        passes = []
        drafts.clear()
        monkeypatch.setattr(TreeSizer, "earn_retry_credit", lambda sizer: passes.append(None))
        monkeypatch.setattr(TreeSizer, "drafting_pays", property(lambda _: len(passes) > 6))
        may_pay_next = property(lambda _: runs_whole_layer or len(passes) > 5)
        monkeypatch.setattr(TreeSizer, "may_pay_next", may_pay_next)
        answer(runtime_for(path, backend=backend))
        return drafts[0]

    actual = first_draft_after_a_pause(runs_whole_layer=False)
    expected = first_draft_after_a_pause(runs_whole_layer=True)
    assert len(actual.token_ids) == len(PROMPT) + 8
    assert np.array_equal(np.sort(actual.top_logits.logits), np.sort(expected.top_logits.logits))


def test_the_layer_is_left_out_if_the_model_would_stream_for_it(tmp_path):
    path = write(tmp_path, "qwen35", changes={"n_embd": 512, "n_ff": 2048})
    with runtime_for(path, "none").planned() as (_, plan, _):
        vram = str(plan.vram_bytes)

    runtime = runtime_for(path, vram=vram)
    with runtime.planned() as (_, plan, _):
        assert not plan.streams_units_at(0)
    assert not runtime.model.mtp
    assert "multi-token-prediction layer is not used" in runtime.reporter.text


def test_a_layer_that_cannot_run_does_not_stop_the_model(tmp_path):
    runtime = runtime_for(write(tmp_path, "qwen35", drop=["blk.4.nextn.enorm.weight"]))
    assert len(answer(runtime)[0].output_ids) == 12
    assert "multi-token-prediction layer is not used" in runtime.reporter.text


@pytest.mark.parametrize("name", ["blk.4.nextn.extra.weight", "blk.4.attn_extra.weight"])
def test_a_layer_with_an_unknown_tensor_is_refused_or_left_out(tmp_path, name):
    path = write(tmp_path, "qwen35", extra={name: np.ones(32)})
    with pytest.raises(NtxError, match=f"does not know: {name}.*--draft lookup"):
        runtime_for(path, "mtp")

    runtime = runtime_for(path)
    assert len(answer(runtime)[0].output_ids) == 12
    assert not runtime.model.mtp
    assert "multi-token-prediction layer is not used" in runtime.reporter.text


def test_copies_of_the_embeddings_and_head_and_a_second_layer_are_passed_over(tmp_path):
    shape = SHAPES["qwen35"]
    copy = np.ones((shape.vocab, shape.n_embd))
    extra = {
        "blk.4.nextn.embed_tokens.weight": copy,
        "blk.4.nextn.shared_head_head.weight": copy,
        "blk.5.nextn.enorm.weight": np.ones(shape.n_embd),
    }
    keys = {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 2}
    path = write(tmp_path, "qwen35", extra=extra, metadata=keys)
    assert runtime_for(path, "mtp").model.mtp


def test_no_graph_keeps_the_address_of_scratch_that_moves(steady_file_of):
    """Only a few rows of a long pass reach the MTP layer if its other sequences were dropped."""
    path = steady_file_of("qwen35")
    tokens = random_tokens(FEW_ROWS + 20)

    def drafts_after_long_passes(backend):
        mtp = SpeculativeConfig(drafter="mtp")
        logits = []
        with load(path, backend, speculative=mtp, context=2048, sequences=4) as runner:
            for _ in range(2):  # The KV cache grows, so the second pass's scratch lies higher.
                kept = CachedSequence()
                batch = Batch()
                batch.append(runner.pages, kept, tokens[:5])
                batch.append(runner.pages, CachedSequence(), tokens)
                runner.forward(batch)
                mtp_batch = Batch()
                mtp_batch.add_committed_rows(kept, tokens[1:6])
                runner.forward_mtp(mtp_batch, range(5), only_kv=True)

                list(runner.prefill(kept, tokens[5:6]))
                mtp_batch = Batch()
                mtp_batch.add_committed_rows(kept, tokens[6:7])
                runner.forward_mtp(mtp_batch, [0])
                logits.append(runner.backend.to_host(runner.logits([0], after_mtp=True)))
        return logits

    replayed = drafts_after_long_passes(ReplayingBackend(0))
    assert np.array_equal(replayed, drafts_after_long_passes("cpu"))


@pytest.fixture
def model_without_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tmp_path / "models" / "m"
    folder.mkdir(parents=True)
    return flash_next.write_flash_next(folder / "M-Q8_0.gguf")


def test_a_separate_layer_drafts_and_changes_no_key(model_without_layer, tmp_path, monkeypatch):
    cache = DiskCacheConfig(tmp_path / "prompts", 16 * MIB)
    drafts = record_draft_logits(monkeypatch)
    alone = runtime_for(model_without_layer)
    plain = answer(alone, cache)
    assert not drafts

    layer = flash_next.write_mtp_layer(model_without_layer.with_name("mtp-M-Q8_0.gguf"))
    joined = runtime_for(model_without_layer)
    drafted = answer(joined, cache)
    assert drafts
    assert str(layer) in joined.reporter.text
    assert drafted[0].cached_tokens >= 48
    assert_same_answers(drafted, plain)
    assert joined.model.file.identity() == alone.model.file.identity()
    assert list(joined.model.file.identity_shards) == [model_without_layer]


@pytest.mark.parametrize("obstacle", ["another model's", "unfinished", "mirror"])
def test_a_separate_layer_that_cannot_be_joined_is_passed_over(
    model_without_layer, tmp_path, obstacle
):
    layer = model_without_layer.with_name("mtp-M-Q8_0.gguf")
    keys = {"qwen4exp.embedding_length": 32} if obstacle == "another model's" else {}
    flash_next.write_mtp_layer(layer, metadata=keys)
    if obstacle == "unfinished":
        layer.write_bytes(layer.read_bytes()[:-4096])
    mirrors = [tmp_path / "copy.gguf"] if obstacle == "mirror" else []
    for mirror in mirrors:
        shutil.copy(model_without_layer, mirror)

    runtime = runtime_for(model_without_layer, mirrors=mirrors)
    assert len(answer(runtime)[0].output_ids) == 12
    assert not runtime.model.mtp
