"""The folder version_1 holds a job that release 0.1.0 left half done.

Later releases must resume it, so never change its files or the values here.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from gguf import GGUFWriter

from ntx_gds.jobs.fingerprint import fingerprint
from ntx_gds.modelfile.gguf_file import open_gguf
from tests.support.batch_jobs import batch, rows, texts, write_lines
from tests.support.tiny import write_tiny

SEED_OF_LINE_5 = 7559058615331291848


def test_it_resumes(model, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")
    out = folder / "out.jsonl"
    record = folder / "out.jsonl.ntx-job"
    # The tiny model's bytes may change with NumPy, so its digest is frozen apart, below.
    recorded_digest = json.loads(record.read_text())["model_digest"]
    record.write_text(record.read_text().replace(recorded_digest, digest(model)))
    kept = out.read_bytes().rpartition(b"\n")[0]
    batch(model, folder / "in.jsonl", out, "-n", 4, status=3)
    assert out.read_bytes().startswith(kept)
    assert {line: row["custom_id"] for line, row in rows(out).items()} == {
        1: "a",
        2: None,
        4: "line-4",
        5: "b",
    }

    seeded = write_lines(tmp_path / "seeded.jsonl", [{"prompt": "Two", "seed": SEED_OF_LINE_5}])
    batch(model, seeded, tmp_path / "out", "-n", 4)
    assert texts(out)[5] == texts(tmp_path / "out")[1]


def test_a_models_digest(tmp_path):
    writer = GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_float32("a.number", 0.1)
    writer.add_array("some.words", ["caf\xe9", "b"])
    writer.add_array("some.numbers", [1, 2])
    writer.add_tensor("small", np.arange(3, dtype=np.float16))
    writer.add_tensor("large", np.arange(1 << 16, dtype=np.float32).reshape(-1, 64))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert (
        digest(tmp_path / "model.gguf")
        == "733d4f40ee11e35fa2244511bdafaf61bc05a7162bca3a318269274622605b7f"
    )


def test_splitting_a_model_keeps_its_digest(model, tmp_path):
    split = write_tiny(tmp_path / "split.gguf", layers=2, shards=3, alignment=64)
    assert digest(split) == digest(model)


def digest(path):
    return fingerprint(open_gguf(path))
