"""The optimizer's side of a compiled step: which rule each parameter follows, and the numbers and state to pass."""

import math
from collections.abc import Mapping
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, optim

from ..acquire.autograd import with_strides
from ..compat import cuda, private
from ..details import SHARED_SETTINGS
from ..errors import UsageError

_SGD_SETTINGS = (*SHARED_SETTINGS, "lr", "momentum", "intake")
_ADAM_SETTINGS = (*SHARED_SETTINGS, "shrink", "intake1", "beta2", "intake2", "eps", "correction2", "step_size")


class Rule(NamedTuple):
    """All about a parameter's update that is no number. `compiler.optimizers` turns it into a graph."""

    kind: str
    state: tuple[str, ...]
    """Its tensors in `optimizer.state`, and `sum` if gradients are accumulated."""
    nesterov: bool

    @property
    def settings(self) -> tuple[str, ...]:
        return _SGD_SETTINGS if self.kind == "sgd" else _ADAM_SETTINGS


class Update:
    """State lives in the user's optimizer, in torch's own form, so checkpoints and schedulers work."""

    def __init__(self, optimizer: Any, accumulate: int) -> None:
        if type(optimizer) not in (optim.SGD, optim.Adam, optim.AdamW):
            raise UsageError(
                f"compile_step knows torch's SGD, Adam and AdamW, not {type(optimizer).__name__}; "
                "use orchestrator.compile(model) in your own loop, which works with any optimizer"
            )
        self.optimizer, self.accumulate = optimizer, accumulate
        self._groups: dict[int, int] = {}
        self._structure: Any = None
        self._sums: dict[Tensor, Tensor] = {}
        self._checked: list[Tensor] = []
        self._still_fit: Any = None

    def structure(self) -> Any:
        """Changes whenever a rule does."""
        groups = self.optimizer.param_groups
        structure = tuple((self._rule(group), (*map(id, group["params"]),)) for group in groups)
        if structure != self._structure:
            self._groups = {identity: index for index, (_, held) in enumerate(structure) for identity in held}
            self._structure = structure
        return structure

    def rule_of(self, weight: Tensor) -> Rule | None:
        index = self._groups.get(id(weight))
        if index is None or not weight.requires_grad:
            return None
        if weight.is_complex():
            raise UsageError("compile_step cannot update complex parameters; use orchestrator.compile(model)")
        rule: Rule = self._structure[index][0]
        return rule

    def loss_of(self, result: Any) -> Tensor:
        loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        if isinstance(loss, (tuple, list)) and loss:
            loss = loss[-1]
        if not isinstance(loss, Tensor) or loss.dim() > 1 or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(
                f"compile_step needs a scalar loss as the output, its `loss` field or its last element; got {found}"
            )
        return loss

    def begin(self, weights: list[Tensor]) -> Run:
        if private.has_step_hooks(self.optimizer, weights):
            raise UsageError("compile_step cannot run hooks on gradients or the optimizer; use orchestrator.compile")
        groups = [self._groups[id(weight)] for weight in weights]
        states = [self.optimizer.state.get(weight) or {} for weight in weights]
        places = [
            (state, name, weight)
            for state, weight, index in zip(states, weights, groups, strict=True)
            for name in self._structure[index][0].state
        ]
        fresh = [state.get("momentum_buffer") is None for state in states]
        tensors = [self._sums.get(weight) if name == "sum" else state.get(name) for state, name, weight in places]
        if (
            len(tensors) != len(self._checked)
            or not all(map(is_, tensors, self._checked, strict=False))
            or not self._still_fit
            or not self._still_fit(*tensors)
        ):
            states = [dict(state) for state in states]  # The optimizer sees none of this until an update succeeds.
            tensors = self._conform(weights, groups, states)
        return Run(self, weights, groups, states, fresh, tensors)  # type: ignore[arg-type]

    def close(self) -> None:
        self._sums, self._checked, self._still_fit = {}, [], None

    def _rule(self, group: dict[str, Any]) -> Rule:
        sums = ("sum",) * (self.accumulate > 1)
        if "momentum" in group and "betas" not in group:
            return Rule("sgd", ("momentum_buffer",) * bool(group["momentum"] != 0) + sums, group["nesterov"])
        return Rule("adam", ("exp_avg", "exp_avg_sq") + ("max_exp_avg_sq",) * group["amsgrad"] + sums, False)

    def _conform(self, weights: list[Tensor], groups: list[int], states: list[dict[str, Any]]) -> Any:
        """Make what is missing, and give the rest its parameter's layout, which the executable takes on trust."""
        tensors = []
        for weight, index, state in zip(weights, groups, states, strict=True):
            group, rule = self.optimizer.param_groups[index], self._structure[index][0]
            if rule.kind == "adam" and "step" not in state:
                state["step"] = torch.zeros(
                    (), device=weight.device if group["capturable"] or group["fused"] else "cpu"
                )
            for name in rule.state:
                holder: dict[Any, Tensor] = self._sums if name == "sum" else state
                key = weight if name == "sum" else name
                if (tensor := holder.get(key)) is None:
                    tensor = torch.zeros_like(weight)
                elif tensor.shape != weight.shape:
                    raise UsageError(
                        f"the optimizer's {name} has shape {[*tensor.shape]}, its parameter {[*weight.shape]}"
                    )
                holder[key] = with_strides(tensor.to(weight.device, weight.dtype), weight.stride())
                tensors.append(holder[key])
        self._checked, self._still_fit = tensors, private.tensor_guard(tensors, geometry=True)
        return tensors


class Run(NamedTuple):
    """The updates of one call."""

    update: Update
    weights: list[Tensor]
    groups: list[int]
    states: list[dict[str, Any]]
    fresh: list[bool]
    """Whether each has yet to get a momentum buffer."""
    tensors: list[Tensor]

    def arguments(self, micro_batch: int) -> list[Tensor]:
        """The inputs that follow the captured tensors: the table of settings, then the state."""
        count, groups = self.update.accumulate, self.update.optimizer.param_groups
        shared = (micro_batch == 0, micro_batch == count - 1, 1 / count)
        rows: dict[tuple[int, float], tuple[float, ...]] = {}
        table = []
        steps = rates = None  # To read a number that lies on a GPU would wait for the last step.
        if _is_on_gpu(self.states[0].get("step")):
            steps = _if_all_on_gpu([state.get("step") for state in self.states])
        if _is_on_gpu(groups[self.groups[0]]["lr"]):
            rates = _if_all_on_gpu([groups[index]["lr"] for index in self.groups])
            groups = [group | {"lr": 1} for group in groups] if rates else groups
        for index, state, fresh in zip(self.groups, self.states, self.fresh, strict=True):
            key = index, math.inf if steps else state["step"].item() if "step" in state else fresh
            if key not in rows:
                rows[key] = (*shared, *_settings(groups[index], key[1]))
            table.append(rows[key])
        settings = cuda.sent(torch.from_numpy(np.array(table, np.float64)), self.weights[0].device)
        if steps or rates:
            _complete(settings, steps, rates)
        return [settings, *self.tensors]

    def commit(self) -> None:
        """Note that an update has been made."""
        optimizer = self.update.optimizer
        if steps := [state["step"] for state in self.states if "step" in state]:
            private.add_one(steps)
        for weight, state in zip(self.weights, self.states, strict=True):
            if state:
                optimizer.state[weight] = state
        self.fresh[:] = [False] * len(self.fresh)
        private.note_step(optimizer)


def _settings(group: dict[str, Any], progress: float) -> tuple[float, ...]:
    """The numbers as torch.optim computes them. `progress` is Adam's step count, or whether SGD's buffer is new."""
    sign, lr, decay = -1 if group["maximize"] else 1, float(group["lr"]), float(group["weight_decay"])
    if "betas" not in group:
        return sign, decay, lr, group["momentum"], 1 if progress else 1 - group["dampening"]
    beta1, beta2 = map(float, group["betas"])
    decay, shrink = (0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1)
    correction1, correction2 = 1 - beta1 ** (progress + 1), math.sqrt(1 - beta2 ** (progress + 1))
    return sign, decay, shrink, 1 - beta1, beta2, 1 - beta2, group["eps"], correction2, lr / correction1


def _is_on_gpu(number: Any) -> bool:
    """A fused or capturable optimizer keeps its counts of steps there, and may keep its rate."""
    return isinstance(number, Tensor) and not number.is_cpu


def _if_all_on_gpu(numbers: list[Any]) -> list[Tensor] | None:
    return numbers if all(map(_is_on_gpu, numbers)) else None


def _complete(table: Tensor, steps: list[Tensor] | None, rates: list[Tensor] | None) -> None:
    """Put these, one for each row, into settings that were worked out for endless steps and for a rate of 1."""
    names = _ADAM_SETTINGS if table.shape[1] == len(_ADAM_SETTINGS) else _SGD_SETTINGS
    columns = dict(zip(names, table.unbind(1), strict=True))
    if steps:
        count = torch.stack(steps).double() + 1
        columns["correction2"].copy_((1 - columns["beta2"] ** count).sqrt())
        columns["step_size"].div_(1 - (1 - columns["intake1"]) ** count)
    if rates:
        rate = torch.stack([each.detach().reshape(()) for each in rates])
        columns["lr" if "lr" in columns else "step_size"].mul_(rate)
        if "shrink" in columns:
            columns["shrink"].sub_(1).mul_(rate).add_(1)
