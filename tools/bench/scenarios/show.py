"""Prints each run as it ends, and then a scenario's ratios."""

from collections.abc import Iterator

from ntx_gds.sizes import GIB
from tools.bench.scenarios.results import Record, Results
from tools.bench.scenarios.runs import Row
from tools.bench.scenarios.table import CHAIN


def say(line: str) -> None:
    print(line, flush=True)


def show_run(record: Record, resident: Record) -> None:
    who, report = "llama.cpp" if record["peer"] else "ntx-gds", record["report"]
    say(
        f"  {record['run']}: {who} {record['flags']} | {record['seconds']:.0f} s, VRAM {record['vram'] / GIB:.2f} GiB"
    )
    if "ceiling_gb_s" in report:
        ceilings = ", ".join(f"{link} {rate:.2f}" for link, rate in report["ceiling_gb_s"].items())
        loading = f"Loaded at {report['load_gb_s']:.2f} GB/s. RAM {report['peak_rss_bytes'] / GIB:.2f} GiB."
        say(f"    {report['device']}. Ceilings in GB/s: {ceilings}. {loading}")
    elif report:
        say(
            f"    expects {report['decode_tok_s']:.4g} tok/s, with {report['ram_budget_bytes'] / GIB:.2f} GiB of RAM"
        )
    for row in record["rows"]:
        rate = f"{row['tok_s']:>11.3f} tok/s" if "tok_s" in row else ""
        say(f"    {row['work']:<24}{rate}  {'; '.join(_details(row))}".rstrip())
        if report and row.get("expert_hit_rate") is not None:
            for line in _against_ceilings(row, report["ceiling_gb_s"], resident):
                say(f"      {line}")
    if record["failure"]:
        say(f"    It {record['failure']}:\n{record['errors']}")


def show_ratios(name: str, results: Results) -> None:
    theirs, ours = results.best(name, peer=True), results.best(name, peer=False)
    for work, (row, record) in ours.items():
        if work in theirs:
            ratio = row["tok_s"] / theirs[work][0]["tok_s"]
            say(
                f"  = {work}: {ratio:.2f}x, {_figure(row, record)} over llama.cpp's {_figure(*theirs[work])}"
            )
    if (one := results.get(name, "one").get("rows")) and (
        many := results.get(name, "ours").get("rows")
    ):
        say(
            f"  = {many[0]['work']}: {many[0]['tok_s'] / one[0]['tok_s']:.1f}x our one-sequence rate"
        )
    if (cycles := results.get(name, "drafted").get("rows")) and (
        plain := results.get(name, "ours").get("rows")
    ):
        cycle_s, chain_s = cycles[0]["pass_s"], results.their_cycle_s(name)
        chain = f"; llama.cpp with a chain of {CHAIN}: {chain_s:.3f} s" if chain_s else ""
        say(f"  = cycle {cycle_s:.3f} s, {cycle_s / plain[-1]['pass_s']:.3f}x a plain pass{chain}")


def _figure(row: Row, record: Record) -> str:
    earlier = ["from the log"] if record.get("earlier") else []
    notes = [record["run"], f"{record['vram'] / GIB:.2f} GiB", *_hits(row), *earlier]
    return f"{row['tok_s']:.5g} ({', '.join(notes)})"


def _hits(row: Row) -> Iterator[str]:
    for key, label in (("expert_hit_rate", "VRAM hits"), ("expert_ram_hit_rate", "RAM hits")):
        if row.get(key) is not None:
            yield f"{label} {row[key]:.1%}"


def _details(row: Row) -> Iterator[str]:
    yield from _hits(row)
    if "sequences" in row:
        yield f"{row['sequences']} at once, decode {row['decode_tok_s']:.2f}, with prompts {row['answer_tok_s']:.2f}"
    if "host_share" in row:
        yield f"{row['host_share']:.1%} outside the model, {row['setup_s']:.1f} s of compiling"
    if "share" in row:
        yield " ".join(f"{link} {share:.0%}" for link, share in row["share"].items())
    if "bytes_per_pass" in row:
        yield "GB a pass: " + " ".join(
            f"{tier} {nbytes / 1e9:.3f}" for tier, nbytes in row["bytes_per_pass"].items()
        )
    yield from (row[key] for key in ("text", "logits_hash") if row.get(key))


def _against_ceilings(row: Row, ceilings: dict[str, float], resident: Record) -> Iterator[str]:
    ram_gb, disk_gb, pass_s = (
        row["bytes_per_pass"]["ram"] / 1e9,
        row["bytes_per_pass"]["disk"] / 1e9,
        row["pass_s"],
    )
    once_s, link = max(
        ((ram_gb + disk_gb) / ceilings["pcie"], "pcie"), (disk_gb / ceilings["disk"], "disk")
    )
    if row["test"] == "prefill" and once_s:
        yield f"{pass_s:.3f} s, {pass_s / once_s:.2f}x the time to move its streamed bytes once ({link})"
    if disk_gb and (wait_s := row.get("disk_wait_s")):
        yield f"disk at {disk_gb / wait_s / ceilings['disk']:.0%} of its ceiling in the {wait_s:.4f} s of reads a pass"
    unhindered = [
        each["pass_s"]
        for each in resident.get("rows", ())
        if each["test"] == row["test"] == "decode"
    ]
    if ram_gb and unhindered and (extra_s := pass_s - unhindered[0]) > 0:
        share = ram_gb / extra_s / ceilings["pcie"]
        yield f"pcie at {share:.0%} of its ceiling in the {1e3 * extra_s:.2f} ms that a pass takes over a resident one"
