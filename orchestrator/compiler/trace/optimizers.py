"""Tracing a whole step: the backward, then the optimizer's update, in place.

Every number that the update needs is an input, so a scheduler compiles nothing.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ...compat import private
from .gradients import divide_products, gradients_of
from .tracer import Tracer, Untraceable

Tensors = Mapping[str, Tensor]


def trace_update(tracer: Tracer, loss: Tensor, rule_of: Callable[[Tensor], Any]) -> dict[str, Any]:
    """`rule_of` gives a parameter's `api.update.Rule`, or None if the optimizer does not hold it.

    The graph gains inputs: a table with a row of settings for each updated parameter, then the state of each.
    """
    if not loss.requires_grad:
        raise Untraceable("its loss depends on no trainable parameter")
    divide_products([loss])
    gradients = gradients_of(tracer, [loss], [torch.ones_like(loss)])
    first = len(tracer.sources) - len(tracer.captured)
    rules = {index: rule for index in gradients if index >= first and (rule := rule_of(tracer.captured[index - first]))}
    if not rules:
        raise Untraceable("its loss depends on none of the optimizer's parameters")
    width = len(next(iter(rules.values())).settings)
    table = tracer.declare("state", [len(rules), width], torch.float64, tracer.symbols.device)
    with torch.no_grad(), private.without_autocast():
        for row, (index, rule) in enumerate(rules.items()):
            weight = tracer.sources[index]
            strides = None if weight.is_contiguous() else [*weight.stride()]
            old = {
                name: tracer.declare("state", weight.shape, weight.dtype, weight.device, strides) for name in rule.state
            }
            old["weight"] = weight
            settings = {name: table[row, column] for column, name in enumerate(rule.settings)}
            for name, value in _update(rule, old, gradients[index], settings).items():
                old[name].copy_(value)
    return {"updated": [index - first for index in rules]}


def _update(rule: Any, old: Tensors, gradient: Tensor, settings: Tensors) -> Tensors:
    if "sum" in old:
        gradient = torch.where(settings["first"] > 0, 0, old["sum"]) + gradient * settings["share"]
    new = (_sgd if rule.kind == "sgd" else _adam)(rule, old, gradient * settings["sign"], settings)
    if "sum" not in old:
        return new
    # Only the last micro-batch applies the update, so one executable serves any count of them.
    return {name: torch.where(settings["last"] > 0, value, old[name]) for name, value in new.items()} | {
        "sum": gradient
    }


def _sgd(rule: Any, old: Tensors, gradient: Tensor, settings: Tensors) -> Tensors:
    new = {}
    gradient = gradient + old["weight"] * settings["weight_decay"]
    if "momentum_buffer" in old:
        buffer = new["momentum_buffer"] = old["momentum_buffer"] * settings["momentum"] + gradient * settings["intake"]
        gradient = gradient + buffer * settings["momentum"] if rule.nesterov else buffer
    return new | {"weight": old["weight"] - gradient * settings["lr"]}


def _adam(rule: Any, old: Tensors, gradient: Tensor, settings: Tensors) -> Tensors:
    gradient = gradient + old["weight"] * settings["weight_decay"]
    mean = old["exp_avg"] + (gradient - old["exp_avg"]) * settings["intake1"]
    square = old["exp_avg_sq"] * settings["beta2"] + gradient * settings["intake2"] * gradient
    new = {"exp_avg": mean, "exp_avg_sq": square}
    if "max_exp_avg_sq" in old:
        square = new["max_exp_avg_sq"] = torch.maximum(old["max_exp_avg_sq"], square)
    denominator = square.sqrt() / settings["correction2"] + settings["eps"]
    return new | {"weight": old["weight"] * settings["shrink"] - mean * settings["step_size"] / denominator}
