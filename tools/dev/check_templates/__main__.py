"""Tries each chat template in a folder, such as llama.cpp's models/templates.

    python -m tools.dev.check_templates FOLDER [--only TEXT] [--notes]

A template gets a made-up vocabulary in which its tags are control tokens. Then it must give a whole
prompt for each conversation and each schema in cases.py, unless we lack its style of tool call.
A call that it writes must be parsed back, and each turn of an agent must extend the prompt.

A fault is ours to mend, and makes the exit status 1. A note is about what the template itself does.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tools.dev.check_templates.checks import check_template


def main() -> int:
    """Prints the findings and the counts. Returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m tools.dev.check_templates",
        description="Tries each chat template in a folder.",
    )
    parser.add_argument("folder", type=Path, help="holds *.jinja files")
    parser.add_argument("--only", default="", help="try only the files with this in their name")
    parser.add_argument("--notes", action="store_true", help="print notes as well as faults")
    arguments = parser.parse_args()

    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(arguments.folder.glob("*.jinja")):
            if arguments.only not in path.name:
                continue
            style, findings = check_template(path, Path(scratch), counts)
            counts[f"templates, {style}"] += 1
            print(f"{path.stem}: {style}")
            for finding in findings:
                counts[f"{finding.kind}s"] += 1
                if finding.kind == "fault" or arguments.notes:
                    print(f"    {finding.kind}: {finding.text}")
    for name, count in sorted(counts.items()):
        print(f"{count:6}  {name}")
    return 1 if counts["faults"] else 0


if __name__ == "__main__":
    sys.exit(main())
