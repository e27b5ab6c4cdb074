"""These chat templates are for instruct models whose published files have none."""

from pathlib import Path


def built_in_template(name: str) -> str:
    """Returns the source of the template in this folder that has the name."""
    return Path(__file__).with_name(f"{name}.jinja").read_text(encoding="utf-8")
