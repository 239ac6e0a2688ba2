"""The recipes of the docs that need no package but transformers: equal to eager, and restarting without a trace."""

import pytest

from scripts.recipes import STORIES
from scripts.stories import compare


@pytest.mark.parametrize("name", ["pipeline", "encoder-decoder", "static-cache"])
def test_a_recipe(orchestrate, name):
    report = compare(STORIES[name])
    assert "plain" not in report
    assert report.endswith("100% of the work is compiled")
