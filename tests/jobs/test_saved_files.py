"""Runs `batch` on files as people save them, and with options that not every request can take."""

import json

import pytest

from ntx_gds.errors import NtxError
from tests.support.batch_jobs import batch_in_process as batch
from tests.support.batch_jobs import rows, texts, write_lines
from tests.support.text_samples import NOT_TEXT

QUESTIONS = ["Name a caf\xe9, please.", "Summarise:\nfirst line"]
CHATS = [
    {"custom_id": str(number), "messages": [{"role": "user", "content": question}]}
    for number, question in enumerate(QUESTIONS, 1)
]
TABLE = f'id,prompt\n1,"{QUESTIONS[0]}"\n2,"{QUESTIONS[1]}"'
OPTIONS = ("-n", 4, "--seed", 1)


def answers(model, source, *flags):
    """Runs a job. Returns each row's id, the length of its prompt and its text."""
    out = source.with_name(f"{source.name}.out")
    batch(model, source, out, *OPTIONS, *flags)
    return [
        (row["custom_id"], row["response"]["body"]["usage"]["prompt_tokens"], text)
        for row, text in zip(rows(out).values(), texts(out).values(), strict=True)
    ]


@pytest.fixture(scope="module")
def expected(model, tmp_path_factory):
    return answers(model, write_lines(tmp_path_factory.mktemp("clean") / "in.jsonl", CHATS))


@pytest.mark.parametrize(
    ("name", "data", "flags"),
    [
        ("p.csv", TABLE.encode(), ()),
        ("p.csv", f"Title\n\n{TABLE}".encode("cp1252"), ("--encoding", "windows-1252")),
        ("p.txt", json.dumps(CHATS, indent=2).encode(), ()),
        ("p.json", json.dumps(CHATS, indent=2).encode(), ()),
        ("p.jsonl", "\n".join(json.dumps(chat, indent=2) for chat in CHATS).encode(), ()),
    ],
    ids=range(5),
)
def test_a_table_or_a_document_gets_the_answers_of_json_lines(
    model, expected, tmp_path, name, data, flags
):
    source = tmp_path / name
    source.write_bytes(data)
    assert answers(model, source, *flags) == expected


def test_raw_continues_a_cell(model, tmp_path):
    table = write_lines(tmp_path / "p.csv", [TABLE])
    requests = [{"custom_id": str(n), "prompt": text} for n, text in enumerate(QUESTIONS, 1)]
    json_lines = write_lines(tmp_path / "p.jsonl", requests)
    assert answers(model, table, "--raw") == answers(model, json_lines)


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        *[("in.txt", *NOT_TEXT[kind]) for kind in ("rtf", "docx", "doc", "pdf", "gzip")],
        *[("in.txt", NOT_TEXT[kind][0], "NUL") for kind in ("png", "zeros", "appended utf-16")],
        ("in.jsonl", NOT_TEXT["png"][0], "no request that can be read"),
        ("in.csv", TABLE.encode("cp1252"), "CSV UTF-8.*--encoding windows-1252"),
        ("in.csv", b"id,question\n1,Why?", "no column named prompt"),
        ("in.txt", json.dumps(CHATS, indent=2).encode()[:-9], "not valid JSON"),
        ("in.yaml", b"- prompt: Hello\n", "Save it as CSV or JSON"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_is_refused_before_the_model_is_opened(tmp_path, name, data, reason):
    source = tmp_path / name
    source.write_bytes(data)
    with pytest.raises(NtxError, match=reason):
        batch(tmp_path / "absent.gguf", source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_a_dash_names_no_file(model, tmp_path, monkeypatch):
    source = write_lines(tmp_path / "in.txt", ["Hello"])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NtxError, match="cannot write to standard output"):
        batch(model, source, "-", *OPTIONS)
    with pytest.raises(NtxError, match="save it to a file"):
        batch(model, "-", "out", *OPTIONS)
    assert list(tmp_path.iterdir()) == [source]


def test_an_option_that_requests_ignore_is_said_once(model, tmp_path):
    own_system = {"messages": [{"role": "system", "content": "x"}, *CHATS[0]["messages"]]}
    lines = [{"prompt": "a"}, {"prompt": "b", "max_tokens": 2, "top_k": 1}, own_system, *CHATS]
    source = write_lines(tmp_path / "in.jsonl", lines)

    stderr = batch(model, source, tmp_path / "a", *OPTIONS, "--system", "Be brief.").stderr
    assert stderr.count('2 of 5 requests, --system is ignored, since "prompt"') == 1
    assert 'Write them as {"messages"' in stderr
    assert "1 of 5 requests, --system is ignored, since they have a system message" in stderr
    assert '1 of 5 requests, --max-tokens is ignored, since they set "max_tokens"' in stderr
    assert stderr.count("is ignored") == 3

    stderr = batch(model, source, tmp_path / "b", *OPTIONS, "--raw").stderr
    assert stderr.count("3 of 5 requests, --raw is ignored") == 1


def test_what_a_table_loses_is_said_before_the_model_loads(model, tmp_path):
    source = write_lines(tmp_path / "in.csv", ["Title", "id,prompt,system", "1,Hi,Be brief.", "2,"])
    stderr = batch(model, source, tmp_path / "out", *OPTIONS, status=3).stderr
    before_loading, _ = stderr.split("Loading")
    assert "Skipping the title above the header on line 2" in before_loading
    assert "and not ['system']" in before_loading
    assert "1 of 2 requests cannot be read. Line 4: Its prompt cell is empty" in before_loading
