"""Arithmetic that only some models need, and only some backends have. Each `cpu_` module specifies its namesake."""

from typing import ClassVar


class ExtraOps:
    feature: ClassVar[str]  # as a refusal names it
