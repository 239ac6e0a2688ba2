"""One layer of an LSTM, a GRU or a plain RNN as one operator, which a library calls back. Importing this registers it.

On the CPU, torch has no such operator that a library could call. A trace of `torch.gru` holds each time step, and so
serves only one length, and `mkldnn_rnn_layer` keeps what its backward needs only while autograd is on.
"""

from typing import Any

import torch
from torch import Tensor

from .releases import essential

with essential():
    _Keys = torch._C.DispatchKey
    _without_exclusion = torch._C._SetExcludeDispatchKeyGuard

NAMESPACE = "orchestrate"
_library = torch.library.Library(NAMESPACE, "FRAGMENT")
_ARGUMENTS = "Tensor[] tensors, str kind, bool has_biases, bool bidirectional"
"""The tensors are the input, with time first, then the first states, then the weights."""


def _layer(tensors: list[Tensor], kind: str, has_biases: bool, bidirectional: bool) -> list[Tensor]:
    """Gives the output and the last states."""
    steps, state, weights = (tensors[0], tensors[1:3], tensors[3:]) if kind == "lstm" else (*tensors[:2], tensors[2:])
    results = getattr(torch, kind)(steps, state, weights, has_biases, 1, 0.0, False, bidirectional, False)
    return [result.contiguous() for result in results]


def _gradients(given: list[Tensor], tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    """The layer is run again, since what its steps have saved cannot be handed through a library."""
    with (
        torch.inference_mode(False),
        _without_exclusion(_Keys.AutogradFunctionality, False),
        _without_exclusion(_Keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [(tensor.clone() if tensor.is_inference() else tensor).detach().requires_grad_() for tensor in tensors]
        found = torch.autograd.grad(_layer(leaves, *settings), leaves, given)
    # The two biases of a layer can be given one tensor, and a library takes each result for its own.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


def _fake_layer(tensors: list[Tensor], kind: str, *settings: Any) -> list[Tensor]:
    steps, states = tensors[0], tensors[1 : 3 if kind == "lstm" else 2]
    of_input, of_state = tensors[1 + len(states) :][:2]
    # The real kernel checks no size. Comparing free ones makes their agreement a condition.
    needed = [(steps.shape[2], of_input.shape[1]), (states[0].shape[2], of_state.shape[1])]
    needed += [(state.shape[1], steps.shape[1]) for state in states]
    needed += [(4 * cell.shape[2], of_state.shape[0]) for cell in states[1:]]
    if any(found != expected for found, expected in needed):
        raise RuntimeError("the input, the state and the weights of a recurrent layer do not agree in size")
    output = steps.new_empty(*steps.shape[:2], states[0].shape[0] * states[0].shape[2])
    return [output, *(state.new_empty(state.shape) for state in states)]


def _fake_gradients(given: list[Tensor], tensors: list[Tensor], *settings: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


for _name, _schema, _real, _fake in (
    ("recur", f"({_ARGUMENTS}) -> Tensor[]", _layer, _fake_layer),
    ("recur_backward", f"(Tensor[] given, {_ARGUMENTS}) -> Tensor[]", _gradients, _fake_gradients),
):
    _library.define(_name + _schema)
    _library.impl(_name, _real, "CPU")
    _library.impl(_name, _fake, "Meta")
