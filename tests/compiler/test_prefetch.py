import pytest
import torch

from orchestrator import compiler
from orchestrator.cache.store import Cache
from orchestrator.compat import codegen
from orchestrator.compiler.build import inductor, prefetch
from orchestrator.compiler.cures import table
from orchestrator.compiler.passes import tiles


@pytest.mark.skipif(bool(codegen.obstacle()), reason="only the lean route has routines")
def test_this_release_of_torch_writes_loops_that_get_a_hint_for_each_slice(tmp_path):
    site = inductor.Site(Cache(tmp_path), "x86-64-v4", torch.device("cpu"), {})
    with compiler.exclusive(), table.applied(site, 0) as cured:
        source = inductor._generated_routine(tiles.Routine("by_panels", 16, 3, "float32"), cured)
    (changed,) = {*prefetch.with_hints(source.kernels).splitlines()} - {*source.kernels.splitlines()}
    assert changed.count("for(") == 2 and changed.count("__builtin_prefetch") == 3
