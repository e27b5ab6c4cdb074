"""A cached conversion must not outlive the code that made its model."""

import inspect

from tests.support.converted import recipe_version
from tests.support.converted.recipes import qwen3next


def test_a_recipe_is_converted_again_when_a_function_that_it_borrows_changes(monkeypatch):
    borrower = recipe_version("merged-qwen35")
    unrelated = recipe_version("gemma3")
    getsource = inspect.getsource

    def edited_source(module):
        return getsource(module) + ("# edited" if module is qwen3next else "")

    monkeypatch.setattr(inspect, "getsource", edited_source)
    assert recipe_version("merged-qwen35") != borrower
    assert recipe_version("gemma3") == unrelated
