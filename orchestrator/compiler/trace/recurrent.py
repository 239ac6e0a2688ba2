"""Tracing recurrent modules on the CPU, one layer at a time and with eager's dropout between the layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...compat import private, purity, recurrence

_OPERATORS = getattr(torch.ops, recurrence.NAMESPACE)


def is_stack(function: Any, args: Sequence[Any]) -> bool:
    """The form for packed sequences has other arguments, and on a GPU the whole stack is one operator already."""
    kinds = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
    return any(function is kind for kind in kinds) and len(args) == 9 and type(args[3]) is bool and args[0].is_cpu


def layer_by_layer(function: Any, args: Sequence[Any]) -> tuple[Tensor, ...]:
    steps, states, weights, has_biases, layer_count, dropout, is_training, bidirectional, batch_first = args
    steps, lasts = steps.transpose(0, 1) if batch_first else steps, []
    # An LSTM has a fused kernel. The steps of the others are traced one by one where they can be, in order to be fused.
    is_opaque = (function is torch.lstm or isinstance(steps.shape[0], torch.SymInt)) and not private.autocast_is_on()
    each, states = len(weights) // layer_count, states if function is torch.lstm else [states]
    for index, first in enumerate(zip(*(state.chunk(layer_count) for state in states), strict=True)):
        if index and dropout and is_training:
            steps = torch.dropout(steps, dropout, True)
        own = weights[index * each : (index + 1) * each]
        if is_opaque:
            steps, *last = Layer.apply((function.__name__, has_biases, bidirectional), steps, *first, *own)
        else:
            state = first if function is torch.lstm else first[0]
            steps, *last = function(steps, state, own, has_biases, 1, 0.0, is_training, bidirectional, False)
        lasts.append(last)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.cat, zip(*lasts, strict=True))


class Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.settings = settings
        ctx.save_for_backward(*tensors)
        return tuple(_OPERATORS.recur(tensors, *settings))

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_OPERATORS.recur_backward(given, ctx.saved_tensors, *ctx.settings)


def is_ours(node: Any) -> bool:
    """Whether a node of autograd's graph is a `Layer`'s, whose backward is part of the revision."""
    return purity.function_of(node) is Layer
