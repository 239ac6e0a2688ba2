"""Forwards that need care to be traced as the plain model runs them."""

import pytest
import torch
from support.models import Lambda, assert_same, check, checked, mlp
from torch import nn

import orchestrator

pytestmark = pytest.mark.usefixtures("inference")


def test_dropout_draws_what_eager_draws():
    model, x = nn.Sequential(nn.Dropout(0.5), Lambda(lambda self, x: x + torch.randn(64))), torch.ones(64)
    fast = orchestrator.compile(model)
    results = []
    for module in (fast, model):
        torch.manual_seed(1)
        results.append([module(x), module(x)])
    assert not torch.equal(*results[0])
    assert_same(*results)


def test_a_cast_to_16_bits_rounds():
    checked(Lambda(lambda self, x: (x - x.bfloat16().float(), (x.half() * 3).long())), torch.randn(40) * 1000)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_part():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(mlp()))
    fast = checked(model, torch.randn(4))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()}, assign=True)
    check(fast, model, torch.randn(4))
    checked(model[1], torch.randn(4))


def test_code_that_asks_which_layer_it_has_gets_the_real_one():
    layers = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])
    skipped = {layers[0]}
    checked(
        Lambda(lambda self, x: [x if layer in skipped else layer(x) for layer in self.layers], layers=layers),
        torch.randn(3),
    )


def test_an_encoder_with_padding_equals_its_eager_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, norm=nn.LayerNorm(8)).eval()
    x, fast = torch.randn(2, 4, 8), orchestrator.compile(model)
    for rows in ([[0, 0, 0, 0], [0, 0, 1, 1]], [[0, 0, 0, 1], [1, 0, 0, 0]]):
        check(fast, model, x, src_key_padding_mask=torch.tensor(rows).bool())


def test_a_custom_operator_runs_its_present_body():
    offset = [1]

    @torch.library.custom_op("test_forwards::shift", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + offset[0]

    shift.register_fake(torch.empty_like)
    model = Lambda(lambda self, x: shift(x * 2).relu())
    fast = checked(model, torch.randn(3))
    offset[0] = 5
    check(fast, model, torch.randn(3))


def test_attention_has_eagers_strides_and_eagers_nan_for_a_row_that_is_all_masked():
    model, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [True, True, True]])
    found = check(orchestrator.compile(model, fullgraph=True), model, x, x, x, key_padding_mask=padding)
    assert found[0].stride() == model(x, x, x, key_padding_mask=padding)[0].stride()
