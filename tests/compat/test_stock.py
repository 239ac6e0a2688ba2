"""Our changes to AOTInductor's stock build, as far as they show on the CPU."""

import faulthandler
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.devices import stock_route
from support.models import Lambda, checked
from torch import nn

import orchestrator

_meetings = []


@torch.library.custom_op("orchestrate_tests::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    for meeting in _meetings:
        meeting.wait(60)
    return x + 1


meet.register_fake(torch.empty_like)


def test_a_stock_library_refuses_a_bad_index_and_takes_two_threads_at_once(inference, tmp_path, monkeypatch):
    (cache := tmp_path / "my café").symlink_to(inference.cache_dir)  # torch's own commands cannot take this path.
    monkeypatch.setenv("ORCHESTRATE_CACHE_DIR", str(cache))
    table, ids = nn.Embedding(4, 3), torch.arange(4)
    with stock_route():
        fast = checked(Lambda(lambda self, ids: meet(self.table(ids)), table=table), ids[:2])
    assert [event.details["route"] for event in inference.events("compile")] == ["stock"]
    with pytest.raises(orchestrator.IndexOutOfRange):
        fast(ids[:2] + 3)
    _meetings.append(threading.Barrier(2))
    faulthandler.dump_traceback_later(60, exit=True)  # A deadlock holds the GIL, so no Python could end it.
    try:
        with ThreadPoolExecutor(2) as pool:
            found = [*pool.map(torch.no_grad()(fast), ids.view(2, 2))]
    finally:
        faulthandler.cancel_dump_traceback_later()
        _meetings.clear()
    assert torch.equal(torch.cat(found), table.weight + 1)
