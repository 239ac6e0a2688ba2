"""A timing assertion. The `orchestrate` fixture installs with the package.

pytest test_timing.py
"""

import orchestrator


def test_four_ranks_share_one_compile(orchestrate):
    orchestrator.compile_all([orchestrator.Job("orchestrator.demo:convnet", ranks=4)], procs=4)

    orchestrate.assert_compiled_once()
    orchestrate.assert_loaded(3)
    orchestrate.assert_no_overlapping_holds()
    first, *others = orchestrate.events("lock_held")
    assert all(hold.duration < first.duration / 10 for hold in others), orchestrate
