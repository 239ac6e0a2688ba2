"""A build takes nothing from the process's settings of torch's compilers, and leaves them as they were."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.models import mlp
from support.processes import run
from torch import nn
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch.fx.experimental import _config as shape_config

import orchestrator
from orchestrator.cache.store import Cache
from orchestrator.compat import configs
from orchestrator.compat.patches import patched

# torch reads the first three in three ways: into a default, as a default of its own kind, and over any patch.
VARIABLES = {
    "TORCHINDUCTOR_CPP_MIN_CHUNK_SIZE": "1",
    "TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT": "0",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1",
    "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": "1",
    "TORCHINDUCTOR_NAN_ASSERTS": "1",
    "AOT_INDUCTOR_DEBUG_INTERMEDIATE_VALUE_PRINTER": "2",
    "TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS": "1",
    "AOTI_RUNTIME_CHECK_INPUTS": "1",
}
PROGRAM = """
    import hashlib, importlib, os, pathlib, torch, orchestrator
    from orchestrator.compat import configs

    def settings():
        found = [importlib.import_module(name).get_config_copy() for name in configs.FOR_BUILDING]
        return repr(found), os.getenv("AOTI_RUNTIME_CHECK_INPUTS")

    with torch.no_grad():
        outcome = orchestrator.compile(torch.nn.LayerNorm(64)).prepare(torch.ones(8, 64))
    with configs.shut_out():
        ours = settings()
    config = torch._inductor.config
    print(hashlib.sha256(pathlib.Path(outcome.path).read_bytes() + repr(ours).encode()).hexdigest())
    print(config.cpp.min_chunk_size, config.force_disable_caches, config.nan_asserts, settings()[1])
"""


def test_variables_reach_the_users_compiles_and_not_ours(inference):
    def build(**variables):
        printed = run(PROGRAM, PYTHONHASHSEED="0", **variables).splitlines()
        shutil.rmtree(Cache().entries)
        return printed

    (plain, _), (with_variables, users) = build(), build(**VARIABLES)
    assert with_variables == plain
    assert users == "1 True True 1"


def test_a_users_settings_reach_no_build_but_options_do(inference):
    def library(**options):
        shutil.rmtree(Cache().entries, ignore_errors=True)
        fast = orchestrator.compile(nn.LayerNorm(64), options=options)
        return Path(fast.prepare(torch.ones(8, 64)).path).read_bytes()

    plain = library()
    with config.patch({"cpp.min_chunk_size": 1, "post_grad_custom_pre_pass": pytest.fail}):
        assert library() == plain
        assert config.cpp.min_chunk_size == 1
    assert library(**{"cpp.min_chunk_size": 1}) != plain


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (config, "fallback_random", True),
        (config, "post_grad_fusion_options", {"a": {}}),
        (functorch_config, "activation_memory_budget", 0.5),
        (shape_config, "backed_size_oblivious", True),
    ],
)
def test_settings_cross_in_neither_direction(module, name, value):
    def read():
        return getattr(module, name)

    def set_and_read():
        with module.patch({name: value}):
            return read(), ours.submit(read_shut_out).result()

    def read_shut_out():
        with configs.shut_out():
            return read()

    default, digest = read(), module.get_hash()
    with ThreadPoolExecutor(1) as ours, ThreadPoolExecutor(1) as users:
        assert users.submit(set_and_read).result() == (value, default)
        with configs.shut_out(), module.patch({name: value}):
            assert (read(), users.submit(read).result()) == (value, default)
            assert module.get_hash() != digest
    assert (read(), module.get_hash()) == (default, digest)


def test_a_build_draws_nothing_and_rewinds_nobodys_draws(training):
    def draw():
        return torch.rand(()).item(), random.random()

    def draw_meanwhile(original, *args):
        drawn.append(elsewhere.submit(draw).result())
        return original(*args)

    drawn, model, x = [], mlp(), torch.ones(2, 4)
    states = torch.get_rng_state(), random.getstate()
    with ThreadPoolExecutor(1) as elsewhere, patched(GraphLowering, "run", draw_meanwhile):
        orchestrator.compile(model).prepare(x)
    drawn.append(draw())
    torch.set_rng_state(states[0])
    random.setstate(states[1])
    assert len(drawn) == 3  # The forward, the backward and afterwards.
    assert drawn == [draw() for _ in drawn]
