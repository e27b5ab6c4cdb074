"""Compares the reads of a step, and its time, with what the drive's ceiling would allow."""

from typing import Any

from tools.bench.run_log import Record
from tools.bench.talk.conversation import Step

# A figure is None where the server or the log lacks something that it needs.
DiskUse = dict[str, Any]


def add_disk_use(step: Step, ceiling_gb_s: float | None, in_ram: Record) -> None:
    """Gives the key "disk" to a step that read from disk, and likewise to its decode.

    `in_ram` is the same side's record with the whole model in RAM. It may be empty.
    """
    if _disk_gb(step):
        disk = step["disk"] = _reads(step, ceiling_gb_s)
        if "first_token_s" in step and ceiling_gb_s:
            disk["time_ratio"] = step["first_token_s"] / disk["at_ceiling_s"]

    decode = step.get("decode", {})
    if _disk_gb(decode) and decode["decoded_tokens"]:
        disk = decode["disk"] = _reads(decode, ceiling_gb_s)
        disk["token_gb"] = disk["gb"] / decode["decoded_tokens"]
        disk["in_ram_token_s"] = _token_s(in_ram)
        if ceiling_gb_s and disk["in_ram_token_s"]:
            ideal_token_s = disk["in_ram_token_s"] + disk["token_gb"] / ceiling_gb_s
            disk["time_ratio"] = 1 / decode["tok_s"] / ideal_token_s


def _disk_gb(step: Step) -> float:
    return float(step.get("streamed_gb", {}).get("disk", 0))


def _reads(step: Step, ceiling_gb_s: float | None) -> DiskUse:
    disk_gb = _disk_gb(step)
    waiting_gb_s = disk_gb / step["disk_wait_s"] if step["disk_wait_s"] else None
    return {
        "gb": disk_gb,
        "waiting_gb_s": waiting_gb_s,
        "ceiling_share": waiting_gb_s / ceiling_gb_s if waiting_gb_s and ceiling_gb_s else None,
        "at_ceiling_s": disk_gb / ceiling_gb_s if ceiling_gb_s else None,
        "time_ratio": None,
    }


def _token_s(record: Record) -> float | None:
    """Returns the time of a token in the record's last decode, if it has one."""
    decodes = [step["decode"] for step in record.get("steps", []) if "decode" in step]
    return 1 / decodes[-1]["tok_s"] if decodes else None
