"""On a torch that we do not know nothing rests on a guess, and a name that is gone is named."""

import importlib
import re
import subprocess
import sys

import pytest
import torch
from support.models import checked, mlp
from torch import nn
from torch._inductor import cpp_builder
from torch._inductor.graph import GraphLowering

import orchestrator
from orchestrator.compat import releases, shapes
from orchestrator.compiler.build import lean, toolchain
from orchestrator.compiler.trace.tracer import Tracer

CPU = torch.device("cpu")
on_a_known_release = pytest.mark.skipif(not releases.is_known(), reason="this torch is not in RELEASES")


@pytest.fixture(autouse=True)
def _not_warned_yet():
    lean._warn_once.cache_clear()


@pytest.mark.parametrize(
    ("version", "known"),
    [
        ("2.11.0", True),
        ("2.16.1+cu132", True),
        ("2.1.0", False),
        ("2.110.0", False),
        ("2.16.0.dev20261101+cpu", False),
        ("2.16.0a0+git1234567", False),
    ],
)
def test_only_a_final_release_is_known(monkeypatch, version, known):
    monkeypatch.setattr(releases, "version", lambda: version)
    assert releases.is_known() == known


@on_a_known_release
def test_a_known_release_takes_the_lean_route_and_any_other_the_stock_one(inference, monkeypatch, caplog):
    checked(nn.Sequential(nn.Embedding(9, 4), mlp()), torch.arange(9))
    assert [event.details["route"] for event in inference.events("compile")] == ["lean"]
    monkeypatch.setattr(releases, "version", lambda: "2.99.0")
    assert [lean.can_build("x86-64", CPU) for _ in range(2)] == [False, False]
    assert caplog.text.count("and this is 2.99.0; compiles take AOTInductor's stock route") == 1


@on_a_known_release
def test_an_optional_name_that_is_gone_brings_one_warning_and_the_stock_route(monkeypatch, caplog):
    monkeypatch.delattr(GraphLowering, "decide_layout_opt")
    assert [lean.can_build("x86-64", CPU) for _ in range(2)] == [False, False]
    assert caplog.text.count("has no torch._inductor.graph.GraphLowering.decide_layout_opt") == 1


def test_an_essential_patch_whose_name_is_gone_is_an_error(inference, monkeypatch):
    monkeypatch.delattr(cpp_builder, "_get_optimization_cflags")
    with pytest.raises(orchestrator.CompileError, match=r"_get_optimization_cflags.*knows torch 2\.11 to"):
        orchestrator.compile(mlp()).prepare(torch.ones(4))


@pytest.mark.parametrize(
    ("user", "module", "name"),
    [
        ("private", "torch._C", "_is_any_autocast_enabled"),
        ("tracing", "torch._dispatch.python", "enable_python_dispatcher"),
        ("shapes", "torch._dynamo.source", "ConstantSource"),
        ("inductor", "torch._inductor.compile_fx", "compile_fx_aot"),
    ],
)
def test_an_essential_import_whose_name_is_gone_is_an_error(monkeypatch, user, module, name):
    spec = importlib.import_module(f"orchestrator.compat.{user}").__spec__
    monkeypatch.delattr(sys.modules[module], name)
    with pytest.raises(orchestrator.CompileError, match=rf"{re.escape(torch.__version__)}.*{name}.*knows torch 2\.11"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


@on_a_known_release
def test_an_unknown_release_drops_no_condition_by_a_functions_name(monkeypatch):
    def conditions():
        tracer = Tracer([4, 5], CPU)
        x = tracer.input(torch.ones(4, 5, 3), ["s0", "s1", 3], exact=False)
        with tracer.running(), tracer.inside_a_call("contiguous"):
            x.transpose(0, 1).contiguous()
        return {*tracer.symbols.conditions()}

    known = conditions()
    monkeypatch.setattr(releases, "version", lambda: "2.99.0")
    assert known == {"s0 >= 1", "s1 >= 1"} < conditions()


@on_a_known_release
def test_each_function_that_is_trusted_by_name_is_in_this_torch():
    names = shapes.LAYOUT_FUNCTIONS | shapes.KERNEL_CHOOSERS
    search = ["grep", "-rhoE", "--include=*.py", rf"def ({'|'.join(names)})\(", *toolchain.torch_folder().glob("_*")]
    assert {*re.findall(r"def (\w+)", subprocess.run(search, capture_output=True, text=True).stdout)} == names
