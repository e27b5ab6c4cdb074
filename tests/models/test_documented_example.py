"""The manual's example of an architecture is real code."""

import inspect
from pathlib import Path

from ntx_gds.models.architectures import glm4moe

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def test_the_page_quotes_the_file():
    assert f"```python\n{inspect.getsource(glm4moe.build)}```" in PAGE.read_text()
