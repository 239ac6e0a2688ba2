"""A real trace: run the forward on fake tensors, for its graph and its recording at once. Imported only on a miss."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments.call import Shape
from ..arguments.disguises import DISGUISED, disguised, undisguised
from ..arguments.sizes import Assumptions
from ..compat import cuda, private, purity
from ..compat.tracing import DATA_DEPENDENT
from ..compiler.graph import Graph
from ..compiler.trace import gradients, optimizers
from ..compiler.trace.tracer import Tracer, Untraceable
from ..errors import Error, Obstacle
from ..guards import origins
from ..notation import name_of
from .calls import Function, replace, tensors_in
from .dry_run import DryRun, begun_again_as_needed, dry_run
from .forward import Forward
from .intercept import RUN, Interceptor, Step
from .replay import Evidence

# These read a tensor's memory without asking the dispatcher, which on a fake tensor can be a signal.
_RAW = ("numpy", "tolist", "__array__", "__dlpack__", "apply_", "map_", "map2_")
_MARKS = ("requires_grad_", "set requires_grad", "detach_", "register_hook", "set grad", "share_memory_")
_REFUSED = {
    "set data": "assigns `.data`; use `copy_`",
    "backward": "calls backward(); use torch.autograd.grad or orchestrator.compile_step",
    "Tensor.grad.__get__": "reads a gradient; use torch.autograd.grad",
    **dict.fromkeys(("data_ptr", "untyped_storage", "storage", "storage_offset"), "asks where a tensor lies in memory"),
    **dict.fromkeys(("grad_fn", "is_leaf", "_version", "_base", "is_inference"), "asks how a tensor came about"),
    **dict.fromkeys(("is_shared", "is_pinned", "is_set_to", "_is_view"), "asks where a tensor lies in memory"),
    **dict.fromkeys(("retains_grad", "output_nr", "_backward_hooks"), "asks what autograd knows of a tensor"),
    **dict.fromkeys(("retain_grad", "register_post_accumulate_grad_hook"), "asks for a gradient to be kept"),
    **dict.fromkeys((*_RAW, "__repr__", "__format__"), "needs the values in a tensor"),
}


class Traced(NamedTuple):
    graph: Graph
    run: DryRun
    passes: list[list[Step]]
    doubt: str | None
    path: list[str]
    """The conditions under which the model's Python goes this way. The run holds only where they do."""
    evidence: Evidence
    """For a verdict, should the graph fail to build."""


@begun_again_as_needed
def trace(forward: Forward, shapes: list[Shape], hints: list[int]) -> Traced:
    """Trace with the inputs at `shapes`, taking the path that the free sizes `hints` lead to."""
    recorders: list[Recorder] = []

    def intercept(is_second: bool) -> Recorder:
        recorders.append(Recorder(forward, shapes, hints))
        return recorders[-1]

    try:
        run = dry_run(forward, intercept, is_slow=True)
    except Obstacle as obstacle:
        # Replay meets such an obstacle too, if it can get that far.
        is_sure = not any(recorder.doubt or recorder.has_failed for recorder in recorders)
        obstacle.evidence = Evidence([each.steps for each in recorders], False) if is_sure else recorders[0].evidence()
        raise
    except Error:
        raise
    except Exception as error:
        if not recorders:  # The forward has not begun, so the fault is not its own.
            raise
        raise _obstacle(error, forward, recorders) from error
    first = recorders[0]
    doubt = next((recorder.doubt for recorder in recorders if recorder.doubt), None)
    return Traced(first.graph, run, [recorder.steps for recorder in recorders], doubt, first.path, first.evidence())


class Recorder(Interceptor):
    """Runs each call on fake twins of its tensors, under a `Tracer`. A constant call is really run as well."""

    graph: Graph
    path: list[str]

    def __init__(self, forward: Forward, shapes: list[Shape], hints: list[int]) -> None:
        super().__init__(forward)
        self.steps: list[Step] = []
        self.place: str | None = None
        """The user's line at which a call failed."""
        self._tracer = tracer = Tracer(hints, forward.device)
        self.has_failed = False
        """Whether it has failed in a way that replay would not, such as in a torch call."""
        self._sure_steps: list[Step] = []
        inputs = zip(self.call.inputs, shapes, self._input_strides(shapes), strict=True)
        fakes = [tracer.input(tensor, shape, False, strides) for tensor, shape, strides in inputs]
        self._about_floats = Assumptions([*hints, *self.call.numbers.values()])
        self._stand_in_for_arguments(fakes, self._about_floats)

    def evidence(self) -> Evidence:
        """The steps that replay can follow, to the one that failed or to the first that is in doubt."""
        return Evidence([self._sure_steps], True)

    def __enter__(self) -> Recorder:
        self._tracer.start()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._tracer.stop()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with self._tracer.inside_a_call(func.__name__):
            try:
                return super().__torch_function__(func, types, args, kwargs)
            except Exception:
                self.has_failed = True
                self.place = self.place or self._place()
                raise

    def size_text(self, size: Any) -> str:
        return self._tracer.size_text(size)

    def is_computed(self, tensor: Tensor) -> bool:
        return self._tracer.is_computed(tensor)

    def is_constant(self, tensor: Tensor) -> bool:
        return self._tracer.is_constant(tensor)

    def _note_sure(self, step: Step) -> None:
        """`step` is about to be made, so it has no answer yet."""
        if not (self.doubt or self._tracer.doubt or self.has_failed):
            self._sure_steps[-1:] = [*self.steps[-1:], step]

    def _capture(self, tensor: Tensor) -> str:
        if self._tracer.is_fake(tensor):  # Made where the function mode could not see.
            self.doubt = "some of its tensors are computed outside torch's Python functions"
            self._name_new(tensor, "t")
            return self._names[id(tensor)]
        text = super()._capture(tensor)
        self._tracer.twin(tensor)
        return text

    def _read(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = replace((args, kwargs), DISGUISED, undisguised)
        answer = func(*replace(args, Tensor, self._tracer.look_alike), **kwargs)
        return replace(answer, torch.SymInt, disguised)

    def _step(self, function: Function, text: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        expressions = [*map(self.size_text, self._sizes)]
        self._note_sure(Step(text, expressions, None))
        given = [*tensors_in((args, kwargs))]
        constant = not expressions and all(map(tracer.is_constant, given))
        if not constant and (refusal := _REFUSED.get(function.name) or _REFUSED.get(function.short_name)):
            raise Untraceable(f"it {refusal}")
        if function.short_name in _MARKS and self._marks_a_real_tensor(function, args, kwargs):
            raise Untraceable(
                f"it changes an input or a weight with {function.name}, which an executable cannot repeat"
            )
        if not private.forward_grad_is_on():
            tracer.check_function_arguments(given)
        layouts = [(twin, twin.shape, twin.stride()) for twin in map(tracer.twin, given)]
        fake_args, fake_kwargs = replace(replace((args, kwargs), DISGUISED, undisguised), Tensor, tracer.twin)
        if self.reach.has_lent_an_array:
            fake_args, fake_kwargs = replace((fake_args, fake_kwargs), np.ndarray, self._as_described)
        mark, was_traced = tracer.mark(), function.short_name not in _RAW
        try:
            fake: Any = tracer.call(func, fake_args, fake_kwargs) if was_traced else None
        except Exception as error:
            if not constant or tracer.drew_since(mark) or isinstance(error, Untraceable):
                raise
            fake, was_traced = None, False  # It needs values, which constants have.
        if (
            function.short_name == "one_hot" and not constant
        ):  # Before 2.13 it checks its labels only when they are real.
            tracer.check_labels(tracer.twin(given[0]), fake.shape[-1])
        if constant and not tracer.drew_since(mark):
            result = self._run_constant(func, args, kwargs, was_traced)
            tracer.pair_constants([*tensors_in(result)], [*tensors_in(fake)], mark)
            self._name_constants(result)
            self.steps.append(Step(text, [], RUN))
            return result
        # The old sizes are put into words only now, since the call may have shown that two of them are one.
        if any(tracer.layout_of(twin) != tracer.in_words(shape, strides) for twin, shape, strides in layouts):
            self.doubt = f"it changes a tensor's shape in place, with {function.name}"
        originals = {id(tracer.twin(tensor)): tensor for tensor in given}
        result = replace(fake, Tensor, lambda tensor: originals.get(id(tensor), tensor))
        self.steps.append(Step(text, expressions, self._outline(result)))
        self._note_computation(text)
        return result

    def _marks_a_real_tensor(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Such a call would change only the twin, and leave the caller's tensor as it was."""
        source = self._source_of(args[0])
        if source is None or "requires_grad" not in function.short_name:
            return source is not None
        return bool(source.requires_grad != (*args[1:], *kwargs.values(), True)[0])

    def _run_constant(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], was_traced: bool) -> Any:
        """Where the call could not be traced, the graph must learn in another way all that it did."""
        with self._tracer.paused(), purity.as_eager_dispatches():
            if was_traced:
                return func(*args, **kwargs)
            states = [(generator, generator.get_state()) for generator in cuda.generators(self.forward.device)]
            before = [(tensor, tensor.clone()) for tensor in tensors_in((args, kwargs))]
            result = func(*args, **kwargs)
            if not all(torch.equal(state, generator.get_state()) for generator, state in states):
                raise Untraceable("it draws random numbers in a way that needs the values in a tensor")
            changed = [tensor for tensor, old in before if not torch.equal(tensor, old)]
        for tensor in changed:
            self._tracer.catch_up(tensor)
        return result

    def _outline(self, result: Any) -> Any:
        """The inverse of `Replayer._answer`."""
        if isinstance(result, Tensor):
            if id(result) in self._names:
                return "same", self._names[id(result)]
            self._name_new(result, "t")
            return "new", *self._tracer.layout_of(result), name_of(result.dtype), result.device.type
        if type(result) in (tuple, list) or type(result).__module__ == "torch.return_types":
            return type(result).__name__, [*map(self._outline, result)]
        if type(result) not in (type(None), bool, int, float, str):
            self.doubt = f"torch hands it a {type(result).__name__}, which replay cannot make"
            return "value", None
        return "value", result

    def _finish(self, text: str, outputs: list[Tensor], loss: Tensor | None) -> None:
        self._note_sure(Step(text, [], None))
        self.has_failed = True  # Replay does nothing of what follows, so it could not fail here.
        self._trace_the_end(text, outputs, loss)
        self.has_failed = False

    def _trace_the_end(self, text: str, outputs: list[Tensor], loss: Tensor | None) -> None:
        self.steps.append(Step(text, [], None))
        self._note_computation(text)
        tracer = self._tracer
        self.doubt = self.doubt or tracer.doubt
        with tracer.running(), tracer.inside_a_call("grad", follow=True):
            outputs = [*map(tracer.twin, outputs)]
            extras = {}
            gradients.require_no_gradient_in_writes(tracer)
            if self.forward.update and loss is not None:
                extras = optimizers.trace_update(tracer, tracer.twin(loss), self.forward.update.rule_of)
            elif torch.is_grad_enabled():
                extras = gradients.trace_backward(tracer, outputs)
            self.graph = tracer.finish(outputs, extras)
        self.doubt = self.doubt or tracer.doubt
        if len(tracer.captured) != len(self.captured):
            self.doubt = self.doubt or "torch is handed some of its tensors out of sight"
        self.path = [*tracer.symbols.path(), *self._about_floats.conditions]
        self.captured = tracer.captured
        self.consulted |= {id(tensor): tensor for tensor in self.captured}
        if "gradients" in self.graph.extras:
            gradients.require_no_views_of_inputs(self.graph)
            # The Python around a child may well ask for such a gradient, and its user has not asked for an executable.
            if self.forward.entry in ("hooks", "past hooks") and self.graph.extras["inner"]:
                raise Untraceable("one of its outputs is computed from another, and a gradient may be wanted of that")
        for index in self.graph.exposed:
            position = index - len(self.inputs)
            if 0 <= position < len(self.captured) and id(self.captured[position]) not in self.reach.seen:
                raise Untraceable(
                    "it changes or returns a tensor that neither the model holds nor a torch function made, "
                    "such as one from torch.from_numpy or torch.FloatTensor; clone that tensor first"
                )


def _obstacle(error: Exception, forward: Forward, recorders: list[Recorder]) -> Obstacle:
    place = recorders[-1].place or origins.users_line(reversed([*traceback.walk_tb(error.__traceback__)]))
    if isinstance(error, DATA_DEPENDENT):
        cause = "it needs the values in a tensor, to branch on or for a shape"
    else:
        cause = str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"
    obstacle = Obstacle(place or forward.line, cause, not isinstance(error, (*DATA_DEPENDENT, Untraceable)))
    # Replay can show whether an error in the forward's own Python is one that only fake tensors bring about.
    obstacle.evidence = recorders[0].evidence() if recorders[-1].has_failed else Evidence([recorders[0].steps], False)
    return obstacle
