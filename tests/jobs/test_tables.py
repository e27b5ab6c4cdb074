"""Tests the reading of CSV and TSV files, as spreadsheets export them and people type them."""

import csv
import io
import random

import pytest

from ntx_gds.errors import NtxError
from ntx_gds.jobs.input.file import MAX_ENTRY_CHARS
from tests.support.batch_inputs import read, read_prompts

EXPECTED = [("1", "Name a river, please."), ("2", 'Summarise "caf\xe9":\nfirst line')]
RIVER = '"Name a river, please."'
SUMMARY = '"Summarise ""caf\xe9"":\nfirst line"'
ROWS = f"1,{RIVER}\n2,{SUMMARY}\n"


@pytest.mark.parametrize("name", ["in.csv", "in.TXT"])
@pytest.mark.parametrize(
    "text",
    [
        f"id,prompt\n{ROWS}",
        f"id,prompt\n{ROWS}".rstrip(),
        f"id;prompt\n1;Name a river, please.\n2;{SUMMARY}",
        f"id\tprompt\n1\tName a river, please.\n2\t{SUMMARY}",
        f"sep=^\nid^prompt\n1^{RIVER}\n2^{SUMMARY}",
        f'"sep=,"\n" ID ","Prompt\xa0"\n{ROWS}',
        f"custom_id, PROMPT\n1, {RIVER}\n2, {SUMMARY}",
        f"id , prompt \n1 , {RIVER} \n2 , {SUMMARY} \n",
        f"\n,,\n,id,prompt,,\n,,\n,1,{RIVER},,\n\n,2,{SUMMARY},,\n , ,\n",
        f"Questions, of May\nBy:,me\nid,prompt\n{ROWS}",
        f"```csv\nid,prompt\n{ROWS}```\n",
        f"Prompt, May 2026;\nid;prompt\n1;{RIVER}\n2;{SUMMARY}",
        f"Prompt,\n,\nid,prompt\n{ROWS}",
        f'"Expected\nanswer",prompt,id,notes\nNile,{RIVER},1\n,{SUMMARY},2,"a;b"',
        f"id,prompt\n1,{RIVER},\n2,{SUMMARY},\n",
        f"id,prompt\n1,{RIVER}\n\ufeffid,prompt\n2,{SUMMARY}",
    ],
)
def test_each_way_to_save_a_table_gives_its_requests(tmp_path, name, text):
    assert read_prompts(tmp_path / name, text) == EXPECTED


@pytest.mark.parametrize("seed", range(40))
def test_whatever_the_csv_library_writes_is_read_back(tmp_path, seed):
    rng = random.Random(seed)
    pieces = [*',;\t|"\n {[', "word", "\xe9", "\U0001f600", "\u2028"]
    texts = ["".join(rng.choices(pieces, k=8)) + "?" for _ in range(20)]
    columns = rng.sample(["prompt", "id", "notes", ""], k=4)
    saved = io.StringIO()
    writer = csv.DictWriter(
        saved,
        columns,
        delimiter=rng.choice(",;\t"),
        quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    )
    writer.writeheader()
    for index, text in enumerate(texts):
        writer.writerow({"id": index, "prompt": text, "notes": rng.choice(texts)})
    content = saved.getvalue().replace("\r\n", rng.choice(["\n", "\r\n", "\r"]))
    data = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
    found = read_prompts(tmp_path / rng.choice(["in.csv", "in.tsv", "in.txt"]), data)
    assert found == [(str(index), text) for index, text in enumerate(texts)]


@pytest.mark.parametrize("name", ["in.csv", "in.txt"])
@pytest.mark.parametrize("title", ["", "Rivers, lakes and seas\n\n"])
def test_a_single_column_needs_no_quotes(tmp_path, name, title):
    text = f'{title}Prompt\nOne, two; three\n"Hello" in French?\n"a,\nb"\nprompt\n'
    assert read_prompts(tmp_path / name, text) == [
        ("request-1", "One, two; three"),
        ("request-2", '"Hello" in French?'),
        ("request-3", "a,\nb"),
        ("request-4", "prompt"),
    ]


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(tmp_path):
    found = read_prompts(tmp_path / "in.tsv", 'id\tprompt\na\t"Hello" in French?\nb\tA 5" nail')
    assert found == [("a", '"Hello" in French?'), ("b", 'A 5" nail')]


def test_the_rule_of_a_markdown_table_is_no_request(tmp_path):
    text = "|id|prompt|\n|---|:--- |\n|a|Why?|\n"
    assert read_prompts(tmp_path / "in.md", text) == [("a", "Why?")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "first",
    [
        "\tAn indented line",
        "A line that ends in a tab\t",
        "Define these words: ego, id, superego",
        "Define these words: quick, prompt, id",
        "Order these: quick,prompt,swift",
        "Write SQL for the columns name,id,age",
    ],
)
def test_prose_that_starts_like_a_header_is_read_line_by_line(tmp_path, first, encoding):
    content = f"{first}\nName a sea.\n".encode(encoding)
    found = read_prompts(tmp_path / "in.txt", content)
    assert found == [("line-1", first), ("line-2", "Name a sea.")]


def test_a_bad_row_fails_alone_and_names_its_line(tmp_path):
    path = tmp_path / "in.csv"
    text = 'id,prompt\na,"1\n2"\n\nb,Hello, world\nc,\nd\na,again\n,no id\ne,Hi, you,\n'
    assert read_prompts(path, text) == [
        ("a", "1\n2"),
        ("b", "invalid_line"),
        ("c", "invalid_line"),
        ("d", "invalid_line"),
        (None, "duplicate_custom_id"),
        ("request-6", "no id"),
        ("e", "invalid_line"),
    ]
    found = read(path)
    assert found[1].located_message.startswith("Line 5: It has 3 cells, and the header has 2.")
    assert found[4].located_message.startswith("Line 8: The id 'a' is also on line 2.")


def test_a_long_cell_is_read_up_to_the_limit(tmp_path):
    long_text = "word\n" * 200_000
    assert read_prompts(tmp_path / "in.csv", f'id,prompt\n1,"{long_text}"') == [("1", long_text)]
    with pytest.raises(NtxError, match="line 2 .* longer than the limit"):
        read_prompts(tmp_path / "in.csv", f"id,prompt\n1,{'x' * MAX_ENTRY_CHARS}")


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("in.csv", "id,question\n1,Why?", r"no column named prompt.*\['id', 'question'\]"),
        ("in.csv", "Why?\nHow?", "no column named prompt"),
        ("in.csv", "type,text\nprompt,Why?\nanswer,Because.", "no column named prompt"),
        ("in.txt", "id,question\n1,Why?", "no column named prompt"),
        ("in.txt", "Question;ID\nWhy?;1", "no column named prompt"),
        ("in.txt", "id\tquestion\n1\tWhy?", "no column named prompt"),
        ("in.txt", "n\tquestion\r\n1\tWhy?".encode("utf-16"), "no column named prompt"),
        ("in.csv", "prompt,Prompt\na,b", "more than one column 'prompt'"),
        ("in.csv", "id,prompt\n", "has no requests"),
        ("in.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3 .* quote that is not closed"),
        ("in.csv", 'prompt\n"a\n"b"\nc\n', "line 2 .* quote that is not closed"),
        ("in.csv", 'id,prompt\n1,"Say "hi" now"\n', "line 2 .* text after a closing quote"),
        ("in.csv", b"prompt\na\ncaf\xe9", "Line 3 .*CSV UTF-8.*--encoding windows-1252"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_whole(tmp_path, name, content, reason):
    with pytest.raises(NtxError, match=reason):
        read_prompts(tmp_path / name, content)
