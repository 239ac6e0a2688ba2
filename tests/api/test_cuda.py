"""CUDA on a GPU. `python -m scripts.cuda` runs these, and with `--device cpu` or `null` those that need no real one."""

import copy
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import learners
from support.devices import DEVICE, NULL_GPU, as_on_a_gpu, assert_never_waits, generate
from support.models import Lambda, assert_same, check, mlp, statuses
from support.processes import finish, run, start
from support.splitting import around, parts
from torch import nn

import orchestrator
from orchestrator.compiler.cures import table

ON_GPU = DEVICE == "cuda" and torch.cuda.is_available()
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and not ON_GPU, reason="needs a GPU")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="the CPU cannot stand in for this")
needs_values = pytest.mark.skipif(bool(NULL_GPU), reason="a null GPU computes nothing")
needs_two_gpus = pytest.mark.skipif(not ON_GPU or torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def _no_caution(training, monkeypatch):
    """A library that fails its check is not built again, which would hide the fault."""
    monkeypatch.setattr(table, "CAUTIONS", table.CAUTIONS[:1])
    with as_on_a_gpu():
        yield


def whole(model, **keywords):
    """A model that ran plainly would agree with itself."""
    return orchestrator.compile(model, fullgraph=True, **keywords)


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def batch_for(make, size=4):
    return [tensor.to(DEVICE) for tensor in learners.data(make, size)]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def random_state(device):
    """It is kept on the CPU, so even a null GPU shows how many numbers have been drawn."""
    return (torch.cuda.get_rng_state(device) if ON_GPU else torch.get_rng_state()).tolist()


def test_inference_a_restart_and_an_export(inference, tmp_path):
    model, x = mlp().to(DEVICE), randn(2, 4)
    first, second = whole(model), whole(model)
    for fast in (first, second):
        check(fast, model, x)
    assert (statuses(first), statuses(second)) == (["compiled"], ["loaded"])
    assert ("+sm_" in next(inference.cache_dir.glob("*/buckets/*/*/*/*")).name) == ON_GPU
    assert inference.events("compile")[0].details["check"].startswith("agrees with the model")
    first.export(tmp_path / "model.export")
    with orchestrator.load(tmp_path / "model.export") as loaded:
        check(loaded, model, x)


def test_a_second_build_repeats_a_kernel_and_neither_draws_a_number(inference):
    x = randn(8, 4)
    before = random_state(x.device)
    for model in (Lambda(lambda self, x: x.softmax(1)), Lambda(lambda self, x: x.softmax(1) @ x.T)):
        check(whole(model), model, x)
    inference.assert_compiled(2)
    assert random_state(x.device) == before


def test_a_cache_whose_path_has_a_space_and_an_accent(inference, tmp_path):
    model = Lambda(lambda self, x: x.sin() * 2)
    check(whole(model, cache_dir=tmp_path / "my café"), model, randn(3))


def test_quotients_and_the_smallest_floats_are_eagers_though_the_check_has_not_met_them(inference):
    model = Lambda(lambda self, x, y: ((x / y).floor(), x.ceil(), x.log()))
    fast, whole_numbers = whole(model), torch.arange(1.0, 1000, device=DEVICE)
    for x in (whole_numbers + 0.5, whole_numbers, whole_numbers * 7, whole_numbers * 1e-42):
        check(fast, model, x, whole_numbers)


def test_free_axes(inference):
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU()).to(DEVICE)
    fast = whole(model, dynamic={"input": {0: "batch", 1: "length"}})
    for batch, length in ((3, 7), (1, 1), (2, 1), (70, 1000)):
        assert_same(fast(x := randn(batch, length, 4)), model(x), 1e-4)
    assert statuses(fast) == ["compiled"]


@needs_gpu
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_attention_with_a_free_length_that_falls_to_one(inference, kernel):
    model, kernels = Lambda(lambda self, x: F.scaled_dot_product_attention(x, x, x)), nn.attention.SDPBackend
    fast = whole(model, dynamic={"args[0]": {2: "length"}})
    with nn.attention.sdpa_kernel([getattr(kernels, kernel), kernels.MATH], set_priority=True):
        for length in (16, 5, 1):
            assert_same(fast(x := randn(2, 2, length, 64).half()), model(x), 4e-3)


def test_training_with_dropout_draws_as_eager_does(training):
    model, batch = learners.transformer().to(DEVICE), batch_for(learners.transformer)
    twin, losses, states = copy.deepcopy(model), [], []
    for module in (model, whole(twin)):
        torch.manual_seed(1)
        losses.append(module(*batch))
        losses[-1].backward()
        states.append(random_state(DEVICE))
    assert states[1] == states[0]
    assert_same((losses[1], gradients(twin)), (losses[0], gradients(model)), 1e-4)


def test_training_under_autocast_with_two_outputs_and_no_waiting(training):
    model = Lambda(lambda self, x: (self.net(x).float().square().mean(), self.net(x * 2)), net=mlp()).to(DEVICE)
    twin, x = copy.deepcopy(model), randn(5, 4)
    fast = whole(twin)

    def learn(module):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss, other = module(x)
        loss.backward()
        return loss, other

    assert_same(learn(fast), learn(model), 2e-2)
    assert_same(gradients(twin), gradients(model), 2e-2)
    assert_never_waits(lambda: learn(fast))


def test_a_step_with_convolutions_follows_eager(training):
    model, batch = learners.batch_norm_net().to(DEVICE), batch_for(learners.batch_norm_net)
    twin = copy.deepcopy(model)
    plain, step = (
        orchestrator.compile_step(each, torch.optim.SGD(each.parameters(), 0.1, momentum=0.9)) for each in (model, twin)
    )
    for _ in range(3):
        assert_same(step(*batch), plain.plain(*batch), 5e-3)
    assert_same(twin.state_dict(), model.state_dict(), 5e-3)


def test_a_step_with_fused_adam_follows_eager_and_does_not_wait(training):
    model, batch = learners.linear().to(DEVICE), batch_for(learners.linear)
    twin = copy.deepcopy(model)
    plain, step = (
        orchestrator.compile_step(each, torch.optim.AdamW(each.parameters(), torch.tensor(0.01).to(DEVICE), fused=True))
        for each in (model, twin)
    )
    step(*batch)
    assert_never_waits(lambda: step(*batch))
    for _ in range(4):
        plain.plain(*batch)
    assert_same(twin.state_dict(), model.state_dict(), 1e-4)


def test_generate(inference):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, initializer_range=0.5, pad_token_id=0, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    fast, ids = whole(model), torch.randint(1, 50, (2, 5), device=DEVICE)
    assert generate(fast, ids, 12).tolist() == generate(model, ids, 12).tolist()
    assert 2 <= len(fast.outcomes) <= 4  # Attention's kernels may tell some lengths from others.


def test_threads_and_streams_and_no_waiting(inference):
    model = nn.Sequential(nn.Embedding(9, 4), mlp()).to(DEVICE)
    fast, devices = whole(model), torch.get_device_module(DEVICE)
    check(fast, model, ids := torch.arange(8, device=DEVICE))
    assert_never_waits(lambda: fast(ids))
    with ThreadPoolExecutor(1) as pool:  # This thread has made no other call of CUDA's.
        assert_same(pool.submit(torch.no_grad()(fast), ids).result(), model(ids))

    @torch.no_grad()
    def work(token):
        with devices.stream(stream := devices.Stream()):
            given = torch.zeros_like(ids)
            if ON_GPU:
                torch.cuda._sleep(200_000_000)  # On any other stream, the call would still find zeros.
            for _ in range(50):
                check(fast, model, given.fill_(token))
            assert not NULL_GPU or NULL_GPU.null_was_launched_on(ctypes.c_void_p(stream.cuda_stream))

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(work, range(1, 5))]
    assert statuses(fast) == ["compiled"]


def test_an_unaligned_input_is_written_and_viewed(inference):
    model = Lambda(lambda self, written, viewed: (written.add_(1) * 2, viewed[1:]))
    fast, memory = whole(model), torch.zeros(16, device=DEVICE)
    fast(memory[0:3], memory[4:7])[1].fill_(5)
    assert fast(memory[9:12], memory[13:16])[1].fill_(7).data_ptr() == memory[14:].data_ptr()
    assert NULL_GPU or memory.tolist() == [1, 1, 1, 0, 0, 5, 5, 0, 0, 1, 1, 1, 0, 0, 7, 7]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [pytest.param("accuracy", "differs from eager's", marks=needs_values), ("compile_error", "cannot build")],
)
def test_a_library_that_is_wrong_or_fails_to_build_leaves_the_model_plain(inference, caplog, fault, cause):
    model = Lambda(lambda self, x: x.relu() * 2)
    fast = orchestrator.compile(model, options={f"{'triton' if ON_GPU else 'cpp'}.inject_relu_bug_TESTING_ONLY": fault})
    check(fast, model, randn(3, 19))
    assert "runs plainly" in caplog.text
    assert cause in caplog.text
    assert not [*inference.cache_dir.glob("*/entries/*/*.so")]


def test_a_forward_that_branches_on_a_value_has_its_child_compiled_and_trained(training):
    model = around(lambda self, x: self.body(x) if x.sum() > 0 else -self.body(-x)).to(DEVICE)
    fast, x = orchestrator.compile(twin := copy.deepcopy(model)), randn(3, 4)
    for given in (x, -x):
        results = [module(given) for module in (fast, model)]
        sum(results).sum().backward()
        assert_same((results[0], gradients(twin)), (results[1], gradients(model)))
    assert parts(fast) == {"": "plain", "body": "compiled"}


def test_six_processes_compile_once(inference):
    script = """
        import torch, orchestrator
        from support import devices, models
        torch.set_grad_enabled(False)
        model, x = models.mlp().to(devices.DEVICE), torch.randn(2, 4).to(devices.DEVICE)
        with devices.as_on_a_gpu():
            models.check(fast := orchestrator.compile(model, fullgraph=True), model, x)
        print(*models.statuses(fast))
    """
    assert sorted(map(finish, [start(script) for _ in range(6)])) == ["compiled"] + ["loaded"] * 5


@needs_gpu
def test_the_workers_template_leaves_cuda_for_the_workers_to_start():
    script = """
        import os, torch, orchestrator.api.compile, orchestrator.api.step, orchestrator.compiler
        orchestrator.compiler.preload()
        if os.fork() == 0:
            print(torch.ones(2, device="cuda").device, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(script, PYTORCH_NVML_BASED_CUDA_CHECK="1") == "cuda:0"


@needs_gpu
@needs_values
def test_a_bad_index_fails_an_assertion_on_the_device_as_in_eager(inference):
    script = """
        import torch, orchestrator
        torch.set_grad_enabled(False)
        fast, ids = orchestrator.compile(torch.nn.Embedding(5, 3).cuda(), fullgraph=True), torch.arange(5).cuda()
        print(fast(ids).cpu().shape, flush=True)
        fast(ids + 1).cpu()
    """
    output, errors = start(script).communicate(timeout=300)
    assert "[5, 3]" in output
    assert "device-side assert" in errors
    assert "index out of range in embedding" in output + errors


@needs_gpu
def test_a_change_of_tf32_takes_another_executable(inference):
    model, x = nn.Linear(64, 64).cuda(), randn(64, 64)
    check(fast := whole(model), model, x)
    torch.set_float32_matmul_precision("high")
    try:
        assert_same(fast(x), model(x), 1e-2)
    finally:
        torch.set_float32_matmul_precision("highest")
    check(fast, model, x)
    assert statuses(fast) == ["compiled"] * 2


@needs_two_gpus
def test_a_model_that_moves_to_another_gpu_loads_its_entry_and_draws_there(inference):
    model = Lambda(lambda self, x: self.net(x) + torch.randn(3, device=x.device), net=mlp())
    fast = whole(model)
    for index in (0, 1, 0):
        x, results = torch.ones(2, 4).cuda(index), []
        for module in (model.cuda(index), fast):
            torch.manual_seed(1)
            results.append((module(x), random_state(0), random_state(1)))
        assert_same(*results)
        assert torch.cuda.current_device() == 0
    assert statuses(fast) == ["compiled", "loaded"]


@needs_two_gpus
def test_a_forward_that_uses_a_second_gpu_runs_plainly(inference):
    model = Lambda(lambda self, x: (x + 1).to("cuda:1"))
    check(fast := orchestrator.compile(model), model, randn(3))
    assert "it uses cuda:1" in str(orchestrator.explain(fast))
