"""Real builds for a GPU that is not there. They need a CUDA build of torch and a toolkit."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import absent_gpu
from support.models import Lambda
from torch import nn

from orchestrator import compiler, cuda_toolkit
from orchestrator.arguments.call import Call
from orchestrator.cache.store import Cache
from orchestrator.capture.forward import Forward
from orchestrator.capture.record import trace
from orchestrator.compat.patches import patched
from orchestrator.compiler.build import entry
from orchestrator.compiler.build.inductor import Site

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available() or bool(cuda_toolkit.lack()),
    reason="needs a CUDA build of torch, a toolkit and no GPU",
)


def forward(self, ids):
    hidden = F.gelu(self.layers(ids))
    noise = torch.randn(16, device=ids.device) + torch.rand_like(self.total, device=ids.device)
    return self.total.add_(hidden.softmax(-1).sum(0) + noise) * 2


def test_a_second_build_repeats_a_kernel_and_neither_names_a_gpu(inference, monkeypatch, tmp_path):
    from torch._inductor.codecache import AotCodeCompiler

    absent_gpu.pretend(monkeypatch, tmp_path)
    with torch.device("meta"):
        layers = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 16), nn.LayerNorm(16))
        model, ids = Lambda(forward, layers=layers, total=torch.zeros(16)), torch.arange(5)
    device, sources = torch.device("cuda", 0), []

    def note(stock, graph, wrapper, kernels, calls, **keywords):
        sources.append((wrapper, calls))
        return stock(graph, wrapper, kernels, calls, **keywords)

    with compiler.exclusive(), patched(AotCodeCompiler, "compile", note):
        graph = trace(Forward(model, Call(["ids"], [ids], {}), device), [["s0"]], [5]).graph
        for _ in range(2):
            details = entry.build(graph, [5], Site(Cache(), "x86-64+sm_90", device, {}), tmp_path)
            assert b"-arch sm_90" in (tmp_path / details.libraries["forward"]).read_bytes()
    assert details.asserts_faults
    wrapper, calls = sources[-1]
    assert "container->run(" not in wrapper
    assert "was compiled as" not in wrapper
    assert re.search(r"aoti_torch_cuda_randn\(.*this->device_idx_", wrapper)
    assert '"index": 0' not in (calls or "")  # Some releases call `rand_like` by name.
