"""An executable with a backward, as one operation of autograd's."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..compat import private
from ..compat.autograd import gradient_targets
from ..errors import RunError, UsageError

if TYPE_CHECKING:
    from .executable import Executable


def differentiable_outputs(executable: "Executable", tensors: list[Tensor]) -> list[Tensor]:
    details = executable.details
    trainable = [tensors[at] for at, _ in details.gradients]
    outputs = [*_Differentiable.apply(executable, tensors, *trainable)]  # type: ignore[no-untyped-call]
    earlier: list[Tensor] = []
    for at in (*details.inner, *(at for at in details.differentiable if at not in details.inner)):
        if earlier:
            outputs[at] = _ComputedFrom.apply(outputs[at], *earlier)  # type: ignore[no-untyped-call]
        if at in details.inner:
            earlier.append(outputs[at])
    return outputs


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """`tensor`, or a copy of it that has `strides`."""
    if tensor.stride() == tuple(strides):
        return tensor
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executable: "Executable", tensors: list[Tensor], *trainable: Tensor) -> tuple[Tensor, ...]:
        details = executable.details
        results = executable.forward(tensors)
        outputs, saved = results[: details.output_count], results[details.output_count :]
        # A saved view of an input has a version of its own, so the input is saved too, to notice a change.
        # So are outputs that share memory, since autograd does not know that a change of one changes the other.
        watched = [tensors[index] for index in details.saved_inputs] + [outputs[at] for at in details.shared]
        ctx.save_for_backward(*saved, *watched)
        ctx.executable, ctx.strides = executable, [*map(Tensor.stride, saved)]
        ctx.outputs = {at: (outputs[at].shape, outputs[at].dtype, outputs[at].device) for at in details.differentiable}
        ctx.mark_non_differentiable(*(output for at, output in enumerate(outputs) if at not in ctx.outputs))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("a compiled backward cannot be differentiated again; use the plain model for create_graph")
        details = ctx.executable.details
        saved = [*map(with_strides, _saved_tensors(ctx), ctx.strides)]  # A hook may have packed them.
        tangents, reached = [], set()
        for (at, (shape, dtype, device)), sources in zip(ctx.outputs.items(), details.reaches, strict=True):
            if (tangent := given[at]) is None:
                tangents.append(torch.zeros(shape, dtype=dtype, device=device))
            else:
                tangents.append(tangent.contiguous())  # That of a sum has stride 0.
                reached.update(sources)
        if len(tangents) > 1:
            tangents.append(torch.tensor([given[at] is not None for at in ctx.outputs], device=tangents[0].device))
        gradients = zip(details.gradients, ctx.executable.run("backward", saved + tangents), strict=True)
        # What feeds only unused outputs gets no gradient, as in eager: zeros would still bring weight decay.
        return None, None, *(gradient if index in reached else None for (index, _), gradient in gradients)


def _saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    try:
        saved: tuple[Tensor, ...] = ctx.saved_tensors
    except RuntimeError as error:
        if "second time" not in str(error):
            raise
        raise RunError(f"a compiled call is one operation to autograd, whichever output is used. {error}") from None
    return saved


class _ComputedFrom(torch.autograd.Function):
    """Stands between an output and those that it may be computed from, whose share of its gradient stays inside.

    Autograd then comes by here whenever that share is wanted, which would otherwise be left out in silence.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inner: Tensor) -> Tensor:
        ctx.inner = [*map(weakref.ref, inner)]
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        alive = [output for reference in ctx.inner if (output := reference()) is not None]
        if gradient is not None and alive:
            targets = {*map(id, gradient_targets())}
            if any(id(output) in targets or private.awaits_gradient(output) for output in alive):
                raise UsageError(
                    "the gradient is wanted of an output from which another is computed, by retain_grad(), a hook or "
                    "torch.autograd.grad, but it stays inside the executable; use the plain model for that"
                )
        return gradient, *[None] * len(ctx.inner)
