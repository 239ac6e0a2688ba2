"""`orchestrator.compile_step`: forward, backward and update as one executable."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import settings
from ..acquire.request import Config
from ..arguments import tree
from ..arguments.call import Dynamic, build_arguments, outline_arguments
from ..dispatch.binding import Binding
from ..dispatch.engine import Engine
from ..errors import CompileError, UsageError
from ..outcome import Outcome
from .module import Executables, unwrap
from .update import Update


def compile_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    accumulate: int = 1,
    iterations: int = 1,
    cache_dir: settings.PathLike | None = None,
    on_miss: str | None = None,
    dynamic: Dynamic | bool | None = None,
    target: str = "native",
    options: dict[str, Any] | None = None,
) -> CompiledStep:
    """A function that takes the model's arguments, trains on them, and returns what the model returns.

    The loss is the model's output if that is a scalar, or else its `loss` field or last element. The optimizer is SGD,
    Adam or AdamW. The other keywords are those of `compile`.

    Args:
        accumulate: How many micro-batches are averaged for each update.
        iterations: How many updates a call makes. The first axis of each tensor argument is split as
            iterations x accumulate x micro-batch, and the call returns the output of the last micro-batch.
    """
    for name, count in (("accumulate", accumulate), ("iterations", iterations)):
        if type(count) is not int or count < 1:
            raise UsageError(f"{name} is {count!r}; expected a whole number from 1")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            "compile_step does not average over replicas; put DistributedDataParallel around compile(model)"
        )
    config = Config.checked(cache_dir, on_miss, dynamic, target, options)
    return CompiledStep(unwrap(model), config, Update(optimizer, accumulate), iterations)


class CompiledStep(Executables):
    """One executable serves any count of iterations and of micro-batches: it is called once for each."""

    def __init__(self, model: nn.Module, config: Config, update: Update, iterations: int) -> None:
        self._engine = Engine(model, config, update)
        self._update = update
        self._untraceable: set[Any] = set()
        self._count = iterations * update.accumulate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outline, leaves = outline_arguments(args, kwargs)
        batches = self._split(leaves.tensors)
        leaves.tensors = batches[0]
        binding = self._engine.find(self._engine.kind(outline), leaves)
        binding = binding or self._engine.find_loose(*build_arguments(outline, batches[0])[:2])[0]
        if not binding or binding.executable.is_promise:
            binding = self._resolve(binding, outline, batches[0])
        if not binding:
            return self.plain(*args, **kwargs)
        if binding.places:
            leaves = outline_arguments(args, kwargs, binding.places)[1]
            given = leaves.tensors[: len(leaves.tensors) - len(leaves.carriers)]
            batches = [batch + leaves.carriers for batch in self._split(given)]
        run = self._update.begin([binding.plan.captured[index] for index in binding.executable.details.updated])
        accumulate = self._update.accumulate
        for number, batch in enumerate(batches, 1):
            outputs = binding.run(batch, run.arguments((number - 1) % accumulate))
            if number % accumulate == 0:
                run.commit()
        leaves.tensors = batches[-1]
        return binding.rebuild(outputs, leaves)

    def prepare(self, *args: Any, **kwargs: Any) -> Outcome:
        """Load or compile the executable for these arguments, without running it or changing any state."""
        outline, leaves = outline_arguments(args, kwargs)
        return self._engine.prepare(*build_arguments(outline, self._split(leaves.tensors)[0])[:2])

    def close(self) -> None:
        """Free the executables. The model and the optimizer are untouched, and a later call loads them again."""
        self._engine.close()
        self._update.close()

    @torch.enable_grad()
    def plain(self, *args: Any, **kwargs: Any) -> Any:
        """The same call, made with the plain model and the optimizer's own `step`."""
        outline, leaves = outline_arguments(args, kwargs)
        batches = self._split(leaves.tensors)
        optimizer, accumulate = self._update.optimizer, self._update.accumulate
        optimizer.zero_grad()
        for number, batch in enumerate(batches, 1):
            result = self._engine.plain(*build_arguments(outline, batch)[:2])
            (self._update.loss_of(result) / accumulate).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        leaves = tree.Leaves()
        returned = leaves.outline(result)
        return tree.Builder([tensor.detach() for tensor in leaves.tensors]).build(returned)

    def _resolve(self, found: Binding | None, outline: tree.Outline, batch: list[Tensor]) -> Binding | None:
        """A step needs one graph. But with `on_miss="eager"` a failure is told once, and the plain step goes on."""
        kind = self._engine.kind(outline)
        try:
            if kind not in self._untraceable:
                return self._engine.resolve(found, *build_arguments(outline, batch)[:2])
        except CompileError as error:
            if self._engine.config.on_miss != "eager":
                raise
            from ..acquire.background import report_failure

            self._untraceable.add(kind)
            report_failure(type(self._engine.model).__name__, str(error))
        return None

    def _split(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        count = self._count
        if any(tensor.requires_grad for tensor in tensors):
            raise UsageError("compile_step gives its inputs no gradients; detach them, or use orchestrator.compile")
        if count == 1:
            return [tensors]
        for tensor in tensors:
            if tensor.dim() and (len(tensor) % count or not len(tensor)):
                raise UsageError(
                    f"an input's first axis is {len(tensor)}, not a multiple of iterations x accumulate, {count}"
                )
        pieces = [tensor.chunk(count) if tensor.dim() else [tensor] * count for tensor in tensors]
        return [[piece[index] for piece in pieces] for index in range(count)]
