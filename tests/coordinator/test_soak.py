"""A very short soak. `python -m scripts.soak` runs a long one."""

import re
from pathlib import Path

from support.processes import run


def test_a_short_soak():
    output = run("from scripts.soak import main; main()", "--faults", 6, cwd=Path(__file__).parents[2])
    counts = {name: int(count) for count, name in re.findall(r"(\d+) ([a-z ]+)", output)}
    assert counts["kills"] + counts["stops"] == 6
    assert counts["compiled"] >= 2 and counts["pruned"] >= 1
