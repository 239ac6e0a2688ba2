"""What can be shown of CUDA with no GPU: with fake tensors, the meta device, and the CPU in a GPU's place."""

import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.models import Lambda, assert_same, check, mlp
from support.toolkit import install_toolkit
from torch import nn

import orchestrator
from orchestrator import cuda_toolkit
from orchestrator.acquire import gpu, request
from orchestrator.api import update
from orchestrator.arguments.call import Call
from orchestrator.capture.record import trace
from orchestrator.capture.replay import Mismatch, Recording, replay
from orchestrator.compat import cuda, inductor, stock
from orchestrator.compiler.trace.tracer import Tracer
from orchestrator.dispatch.holdings import Holdings
from orchestrator.errors import Obstacle, RunError

pytestmark = [
    pytest.mark.usefixtures("inference"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py shows this on the real thing"),
]
GPUS = [torch.device("cuda", index) for index in range(2)]
X, IDS = torch.empty(2, 4, device="meta"), torch.empty(2, dtype=torch.int64, device="meta")


@pytest.fixture
def gpus(monkeypatch):
    """Tensors on the meta device are taken to be on GPU `used`, and GPU `current` is the current one."""
    state = SimpleNamespace(used=0, current=0)
    monkeypatch.setattr(request, "_device", lambda tensors, target: GPUS[state.used])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, "current_index", lambda: state.current)
    return state


def request_for(model, *args):
    return request.Request(model, request.Config.checked(None, None, None, "native", None), Call(["x"], args, {}))


def traced(model, *args):
    asked = request_for(model, *args)
    return trace(asked, asked.call.shapes, [])


def replayed(first, model, *args):
    asked = request_for(model, *args)
    return replay(asked, Recording(asked.call.shapes, [], [], first.passes, None, [], {}), [])[0]


def keys(model, *args):
    asked = request_for(model, *args)
    return asked.recipe, asked.keys_of(traced(model, *args).graph, asked.target)[0]


def test_every_gpu_of_a_kind_shares_the_keys_and_the_recording(gpus):
    model = Lambda(lambda self, x: x + torch.rand(4, device=x.device))
    first, keys_on_first = traced(model, X), keys(model, X)
    gpus.used = 1
    assert keys(model, X) == keys_on_first
    assert replayed(first, model, X).result == first.run.result


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cudnn.conv, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False),
    ],
)
def test_precision_is_in_the_keys_of_a_gpu_only(request, monkeypatch, owner, name, value):
    model, old = Lambda(lambda self, x: x + 1), getattr(owner, name)

    def changed_keys(x):
        before = keys(model, x)
        try:
            setattr(owner, name, value)
            return len({*keys(model, x)} - {*before})
        finally:
            setattr(owner, name, old)

    assert changed_keys(torch.ones(2)) == 0
    request.getfixturevalue("gpus")
    assert changed_keys(X) == 2


def test_tritons_version_is_in_the_keys(gpus, tmp_path, monkeypatch):
    found = []
    for version in ("3.6.0", "3.7.0"):
        install_toolkit(tmp_path / version, monkeypatch, triton=version)
        found += keys(Lambda(lambda self, x: x + 1), X)
    assert len({*found}) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x.to("cuda:0"),
        lambda self, x: x.to(GPUS[0]),
        lambda self, x: torch.randn(3, device="cuda"),
        lambda self, x: torch.rand(3, device="cuda:0"),
        lambda self, x: x.new_ones(3, device="cuda"),
    ],
)
def test_a_forward_that_names_a_gpu_is_compiled_only_there(gpus, function):
    model = Lambda(function)
    first = traced(model, X)
    gpus.used = 1
    with pytest.raises(Mismatch, match="on another GPU"):
        replayed(first, model, X)
    with pytest.raises(Obstacle, match="it uses cuda:0, and its inputs and weights are on cuda:1"):
        traced(model, X)


def test_a_model_on_the_cpu_that_uses_a_gpu_is_not_compiled():
    with pytest.raises(Obstacle, match="it uses cuda:0, and its inputs and weights are on cpu"):
        traced(Lambda(lambda self, x: x.to("cuda:0")), torch.ones(2))


def test_the_current_gpu_is_guarded_where_a_forward_leaves_the_index_out(gpus):
    model = Lambda(lambda self, x: x.new_ones(3, device="cuda"))
    (snapshot,) = replayed(traced(model, X), model, X).baseline.snapshots
    assert snapshot.holds()
    gpus.current = 1
    assert not snapshot.holds()


def test_each_gpu_keeps_its_own_executable_of_an_entry():
    holdings, opened = Holdings(), [SimpleNamespace(key="3fa1c2", device=device) for device in GPUS]
    holdings.add(opened[0], None)
    assert holdings.on(GPUS[1]) == {}
    holdings.add(opened[1], None)
    assert [holdings.on(device)["3fa1c2"] for device in GPUS] == opened


def test_a_library_is_opened_and_called_on_its_gpu_and_the_callers_stays_current(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def open_library():
        current[-1] = 1  # As AOTInductor's does.
        return lambda tensors: current[-1]

    monkeypatch.setattr(torch.cuda, "device", device)
    library = gpu.opened_on(GPUS[1], open_library)
    assert (current[-1], library([]), current[-1]) == (0, 1, 0)


@pytest.mark.parametrize("start", [0, 1, 4, 7])
def test_an_unaligned_input_keeps_its_writes_and_views(start):
    def forward(written, viewed):
        return [written.add_(1)[1:], viewed[1:].view(torch.int16), viewed.as_strided([6], [1]) * 2]

    def library(tensors):
        return forward(*(each.clone() if each.data_ptr() % 16 else each for each in tensors))

    sides = []
    for call in (lambda tensors: forward(*tensors), gpu.aligning(library, exposed=[0, 1], mutated=[0])):
        memories = torch.arange(16.0), torch.arange(16.0)
        results = call([memory[start : start + 3] for memory in memories])
        for memory in memories:
            memory.neg_()
        sides.append((memories, results))
    assert_same(*sides)


def test_autograd_starts_no_thread_during_a_trace():
    """Autograd aborts on a fake CUDA tensor where there is no GPU, so only the switch can be seen."""
    with Tracer([], GPUS[0]).running():
        assert not torch.autograd.is_multithreading_enabled()
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize(("dropout", "conditions"), [(0.0, {"s1 != 1"}), (0.1, {"s0 != 1", "s1 != 1"})])
def test_cudnns_attention_is_not_given_lengths_that_it_refuses(dropout, conditions):
    tracer = Tracer([8, 9], GPUS[0])
    with tracer.running(), tracer.inside_a_call("scaled_dot_product_attention"):
        query, key = (tracer.declare("source", [2, 2, size, 8], torch.float16, GPUS[0]) for size in ("s0", "s1"))
        torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, key, None, False, dropout)
    assert {text for text in tracer.symbols.conditions() if "!=" in text} == conditions


@pytest.mark.parametrize("include", ["include", "targets/x86_64-linux/include"])
def test_the_toolkit_is_found_past_an_nvcc_that_is_only_a_script(tmp_path, monkeypatch, include):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(cuda_toolkit, "_USUAL_HOME", tmp_path / "cuda")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    assert cuda_toolkit.lack().startswith("no CUDA toolkit")
    install_toolkit(tmp_path / "cuda", monkeypatch, include)
    assert (cuda_toolkit.lack(), cuda_toolkit.headers()) == (None, tmp_path / "cuda" / include)


def test_without_a_toolkit_the_model_runs_plainly_and_other_machines_are_not_told(
    gpus, inference, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    model = nn.Sequential(mlp()).to("meta")
    fast = orchestrator.compile(model)
    assert fast(X).shape == (2, 3)
    assert "runs plainly, as a whole" in caplog.text
    assert "no CUDA toolkit; install one, or name its folder in CUDA_HOME" in caplog.text
    assert not [*inference.cache_dir.glob("*/entries/*")]
    with pytest.raises(orchestrator.CompileError, match="no CUDA toolkit"):
        orchestrator.compile(model, fullgraph=True)(X)


def test_a_build_times_kernels_on_numbers_of_its_own_and_rewinds_no_generator():
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    before = torch.get_rng_state()
    with inductor._building({}), stock.adjusted():
        example = AlgorithmSelectorCache.generate_example_value([8], [1], "cpu", torch.float32, 0)
        torch.cuda.set_rng_state(None)  # torch's own would fail on this.
    assert example.std() > 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("function", "fault_count", "waits"),
    [
        (lambda self, x, ids: F.embedding(ids, x), 1, False),
        (lambda self, x, ids: F.cross_entropy(x, ids), 1, False),
        (lambda self, x, ids: ids // ids, 0, False),
        (lambda self, x, ids: F.embedding(ids.cpu(), x.cpu()), 1, True),
        (lambda self, x, ids: torch.linalg.cholesky(F.embedding(ids, x).narrow(1, 0, 2)), 2, True),
    ],
)
def test_a_call_waits_for_a_check_only_where_eager_does(gpus, function, fault_count, waits):
    graph = traced(Lambda(function), X, IDS).graph
    assert len(graph.faults) == fault_count
    assert (bool(graph.faults) and not graph.extras.get("asserts_faults")) == waits


def test_a_check_that_is_not_waited_for_is_asserted():
    model, ids = nn.Embedding(5, 3), torch.arange(5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.compiler.trace.value_checks.ValueChecks.can_wait", lambda self: True)
        check(fast := orchestrator.compile(model), model, ids)
    with pytest.raises(RuntimeError, match=r"^index out of range in embedding") as raised:
        fast(ids + 1)
    assert not isinstance(raised.value, orchestrator.Error)


def settings_after_three_steps(make, model):
    optimizer = make(model.parameters(), torch.tensor(0.01, device=model.weight.device))
    for count, weight in enumerate(model.parameters(), 2):
        if "betas" in optimizer.defaults:
            optimizer.state[weight]["step"] = torch.tensor(float(count), device=weight.device)
    rules = update.Update(optimizer, 1)
    rules.structure()
    return rules.begin([*model.parameters()]).arguments(0)[0]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_an_optimizers_numbers_on_a_gpu_are_used_where_they_lie(monkeypatch, kind):
    def make(weights, rate):
        optimizer = kind(weights, weight_decay=0.1)
        optimizer.param_groups[0]["lr"] = rate
        return optimizer

    model = nn.Linear(2, 2)
    expected = settings_after_three_steps(make, model)
    # A number on the meta device cannot be read.
    assert settings_after_three_steps(make, copy.deepcopy(model).to("meta")).shape == expected.shape
    monkeypatch.setattr(update, "_is_on_gpu", lambda number: isinstance(number, torch.Tensor))
    assert_same(settings_after_three_steps(make, model), expected, 1e-14)


def test_the_check_blames_a_library_for_a_failed_kernel_and_not_for_a_lack_of_memory(monkeypatch):
    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    statistics = {"num_ooms": 3}
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: statistics)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=synchronize))
    with pytest.raises(RunError, match="illegal memory access"), cuda.blaming_the_library(GPUS[0]):
        pass
    with pytest.raises(torch.OutOfMemoryError), cuda.blaming_the_library(GPUS[0]):
        statistics["num_ooms"] += 1
        raise RunError("aoti_torch_empty_strided API call failed")
