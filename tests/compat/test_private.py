"""Each private name of torch that the loading side relies on does what we take it to do.

The compiler's are pinned by the tests that compile: any of them fails, or takes the stock route, if a name has moved.
"""

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from orchestrator.compat import memory, private


@pytest.mark.parametrize(
    ("other", "fits", "fits_geometry"),
    [
        (torch.zeros(2, 3), True, True),
        (torch.ones(4, 3), True, False),
        (torch.ones(3, 2).t(), True, False),
        (torch.ones(6), False, False),
        (torch.ones(2, 3).double(), False, False),
        (torch.ones(2, 3, device="meta"), False, False),
        (torch.ones(2, 3, requires_grad=True), False, False),
        (nn.Parameter(torch.ones(2, 3), requires_grad=False), False, False),
        (torch.ones(2, 3).to_sparse(), False, False),
        (torch.ones(2, 3, dtype=torch.cfloat).conj().imag, False, False),
    ],
)
def test_tensor_guard(other, fits, fits_geometry):
    guards = [private.tensor_guard([torch.ones(2, 3)], geometry=geometry) for geometry in (False, True)]
    assert [guard(other) for guard in guards] == [fits, fits_geometry]


def test_a_dicts_length_shows_a_new_attribute_even_in_hot_code():
    kind = type("Holder", (), {})
    for _ in range(200):
        holder, reader = kind(), memory.Reader()
        reader.add_lengths([(vars(holder), 0)])
        read = reader.finish()
        assert reader.are_as_expected(read())
        holder.value = 1
        assert not reader.are_as_expected(read())


def test_this_python_lays_its_objects_out_as_expected():
    assert memory.is_as_expected()


def test_every_mode_shows():
    contexts = [torch.no_grad(), torch.autocast("cpu"), torch.autocast("cpu", torch.float16), torch.device("meta")]
    contexts += [torch.overrides.BaseTorchFunctionMode(), torch.autograd.forward_ad.dual_level()]
    seen, foreign = {private.modes()}, []
    for context in contexts:
        with context:
            seen.add(private.modes())
            foreign += private.foreign_modes()
    assert (len(seen), foreign) == (7, ["BaseTorchFunctionMode", "forward-mode differentiation"])


def test_a_placeholder_has_a_shape_and_refuses_arithmetic():
    placeholder = private.Placeholder.of([2, 3], [1, 2], torch.int8, torch.device("cpu"))
    assert (placeholder.shape, placeholder.stride(), placeholder.dtype) == ((2, 3), (1, 2), torch.int8)
    with pytest.raises(RuntimeError, match="placeholder"):
        placeholder + 1


def test_a_function_turns_forward_gradients_off():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx):
            return private.forward_grad_is_on()

    assert (private.forward_grad_is_on(), Probe.apply()) == (True, False)


def test_a_module_has_the_tables_and_an_optimizer_the_hooks():
    assert {*private.HOOK_TABLES, *private.WEIGHT_TABLES, private.CHILD_TABLE} <= vars(nn.Module()).keys()
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    for register in (
        weight.register_hook,
        weight.register_post_accumulate_grad_hook,
        optimizer.register_step_pre_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(print):
            assert private.has_step_hooks(optimizer, [weight])
        assert not private.has_step_hooks(optimizer, [weight])
