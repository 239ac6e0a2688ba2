"""An executable with a backward, as one operation of autograd's."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..compat import cuda, private
from ..compat.autograd import gradient_targets, is_batched, keeps_graph
from ..errors import RunError, UsageError

if TYPE_CHECKING:
    from .executable import Executable, Recompute


def differentiable_outputs(executable: Executable, tensors: list[Tensor], recompute: Recompute | None) -> list[Tensor]:
    details = executable.details
    trainable = [tensors[at] for at, _ in details.gradients]
    outputs = [*_Differentiable.apply(executable, tensors, recompute, *trainable)]
    earlier: list[Tensor] = []
    for at in (*details.inner, *(at for at in details.differentiable if at not in details.inner)):
        if earlier:
            outputs[at] = _ComputedFrom.apply(outputs[at], *earlier)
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
    def forward(
        ctx: Any, executable: Executable, tensors: list[Tensor], recompute: Recompute | None, *trainable: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.recompute, ctx.trainable = recompute, trainable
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
        if any(map(is_batched, given)):
            raise UsageError("a compiled backward takes no batched gradients; use the plain model, or vectorize=False")
        if torch.is_grad_enabled():
            return None, None, None, *_plain_gradients(ctx, given)
        if not keeps_graph():  # A loss that is kept would otherwise keep the inputs of its call.
            ctx.recompute, ctx.trainable = None, ()
        details = ctx.executable.details
        saved = [*map(with_strides, _saved_tensors(ctx), ctx.strides, strict=False)]  # A hook may have packed them.
        tangents, reached = [], set()
        for (at, (shape, dtype, device)), sources in zip(ctx.outputs.items(), details.reaches, strict=True):
            if (tangent := given[at]) is None:
                tangents.append(torch.zeros(shape, dtype=dtype, device=device))
            else:
                tangents.append(tangent.contiguous())  # That of a sum has stride 0.
                reached.update(sources)
        if len(tangents) > 1:
            are_given = torch.tensor([given[at] is not None for at in ctx.outputs], device="cpu")
            tangents.append(cuda.sent(are_given, tangents[0].device))
        gradients = zip(details.gradients, ctx.executable.run("backward", saved + tangents), strict=True)
        # What feeds only unused outputs gets no gradient, as in eager: zeros would still bring weight decay.
        return None, None, None, *(gradient if index in reached else None for (index, _), gradient in gradients)


def _plain_gradients(ctx: Any, given: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """For `create_graph=True`.

    Views stand for the inputs, since otherwise a weight that has also made an input would count twice.
    """
    views = [tensor.view_as(tensor) for tensor in ctx.trainable]
    outputs = ctx.recompute and ctx.recompute(dict(zip(map(id, ctx.trainable), views, strict=True)))
    used = [at for at in ctx.outputs if given[at] is not None]
    if outputs:
        tangents: Any = [given[at] for at in used]
        found = torch.autograd.grad([outputs[at] for at in used], views, tangents, create_graph=True, allow_unused=True)
        details = ctx.executable.details
        reached = {index for at in used for index in details.reaches[details.differentiable.index(at)]}
        if all(
            each is not None or index not in reached for each, (index, _) in zip(found, details.gradients, strict=True)
        ):
            return found
    raise UsageError(
        "this call cannot be differentiated again, since the plain model cannot repeat it: it draws random numbers, "
        "changes state, ran under autocast or on a GPU, or the model has changed; use the plain model for create_graph"
    )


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
