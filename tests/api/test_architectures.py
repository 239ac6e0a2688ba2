"""Real architectures equal eager, and hit by replay in a new process."""

import transformers as hf
from support.architectures import TEXT, text
from support.models import assert_same
from support.processes import run

import orchestrator

SCRIPT = """
    import torch, orchestrator
    from support import models
    from support.architectures import ARCHITECTURES
    from orchestrator.arguments import tree

    def tensors(value):
        leaves = tree.Leaves()
        return leaves.outline(value), leaves.tensors

    torch.set_grad_enabled(False)
    for name, make in ARCHITECTURES.items():
        model, keywords = make()
        fast = orchestrator.compile(model.eval())
        try:
            (outline, found), (expected_outline, expected) = tensors(fast(**keywords)), tensors(model(**keywords))
            models.assert_same(found, expected, 1e-4)
            assert outline == expected_outline
            print(name, *models.statuses(fast))
        except Exception as error:
            print(name, repr(error))
"""


def test_thirteen_architectures(orchestrate):
    compiled = run(SCRIPT).splitlines()
    assert ([line for line in compiled if not line.endswith(" compiled")], len(compiled)) == ([], 13)
    traces = len(orchestrate.events("trace"))
    assert run(SCRIPT, PATH="").splitlines() == [line.replace("compiled", "loaded") for line in compiled]
    assert [event.job for event in orchestrate.events("trace")[traces:]] == []


def test_models_that_ask_whether_they_are_compiled_or_have_custom_operators_or_experts(inference):
    switch = hf.SwitchTransformersConfig(vocab_size=60, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    experts = {"num_key_value_heads": 2, "num_local_experts": 2, "num_experts_per_tok": 1}
    models = {
        hf.SwitchTransformersEncoderModel(switch): {"input_ids": text()["input_ids"]},
        hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, **experts)): text(),
    }
    for model, keywords in models.items():
        expected, traces = model.eval()(**keywords)[0], []
        for on_miss in ("compile", "error"):
            assert_same(orchestrator.compile(model, on_miss=on_miss)(**keywords)[0], expected, 1e-4)
            traces.append(len(inference.events("trace")))
        assert traces[0] == traces[1]
