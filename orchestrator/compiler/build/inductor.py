"""One Python function of tensors to one AOTInductor library."""

import functools
import itertools
import operator
import shutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ...cache import targets
from ...cache.store import Cache, digest
from ...compat import codegen, inductor, stock
from ...errors import CompileError, UsageError
from ...notation import first_broken
from ...timing.log import logger
from ..cures import sums
from ..passes import attention, onednn, tiles
from ..passes.setting import LANES
from ..symbols import Symbols
from . import lean, shelf, toolchain
from .routines import Routine

Function = Callable[..., Sequence[Tensor]]

# Draw what the plain model draws, and round to 16 bits where it does.
AS_IN_EAGER = {"fallback_random": True, "emulate_precision_casts": True}
_OPTIONS = {
    # Otherwise a reduction crashes with more threads than the builder had, and a builder with one makes serial code.
    "cpp.dynamic_threads": True,
    # This count only decides which loops are worth sharing out, so that the builder's own does not.
    "cpp.threads": 16,
    **AS_IN_EAGER,
    "compile_threads": 1,
    "freezing": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",
}
# Otherwise Triton's quotients are off in the last bit, so that `(x / x).floor()` can be 0, and its `floor` and `log`
# take the smallest floats for 0.
_ON_CUDA = {"eager_numerics.division_rounding": True, "eager_numerics.disable_ftz": True}
# What an entry relies on cannot be an option.
_FIXED = (
    "cpp.dynamic_threads",
    "cpp.march",
    "cpp.simdlen",
    "freezing",
    "aot_inductor.output_path",
    "aot_inductor.package",
)
_OUR_OPERATORS = (tiles.OPERATOR, attention.OPERATOR, onednn.LINEAR, onednn.CONVOLUTION)
_TYPICAL_SIZES = (64, 256, 768)
"""The free sizes of a routine, by which Inductor orders its loops."""
_SERIAL = {"cpp.dynamic_threads": False, "cpp.threads": 1}
_EXTREME_SIZES = (1, 2, 16, 17, 4096)

_routines: dict[tuple[Routine, str], lean.Source] = {}


class Site(NamedTuple):
    """Where and for what to build."""

    cache: Cache
    target: str
    device: torch.device
    options: dict[str, Any]
    """The user's Inductor options."""
    settings: Mapping[str, Any] = {}
    """Inductor options that win over both our defaults and the user's."""
    post_passes: Sequence[Callable[[fx.Graph], None]] = ()
    """Each rewrites, in place, the functional graph that Inductor is about to lower."""
    headers_from: Cache | None = None
    """The user's cache, if `cache` is only a temporary one in its place. Precompiled headers outlive that."""
    maker: str = ""
    """Names this revision and this build of torch. Without it, no routine is kept in the cache or taken from there."""

    @property
    def cpu(self) -> str:
        return targets.split(self.target)[0]

    @property
    def is_lean(self) -> bool:
        return lean.can_build(self.cpu, self.device)


def build_library(
    function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site, path: Path
) -> str:
    """Build `function` for fake `inputs` into `path`, and name the route taken: "lean" or "stock".

    `storages` labels the outputs: two may share memory only if their labels are equal, and one may share an input's
    only if its label is that input's index.
    """
    if site.is_lean:
        try:
            link([generate(function, inputs, storages, site)], len(storages), site, path)
        except CompileError as error:
            logger.info("taking the stock route, as the lean one failed: %s", error)
        else:
            return "lean"
    with site.cache.scratch() as scratch, stock.plain_path(scratch) as work:
        shutil.move(_compile(function, inputs, storages, site, work, is_lean=False), path)
        for calls in work.glob("*.wrapper.json"):
            shutil.move(calls, path.with_suffix(".json"))
    return "stock"


def generate(function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site) -> lean.Source:
    """The C++ of `function`, for the lean route. The arguments are those of `build_library`."""
    with site.cache.scratch() as work, codegen.lean_route() as generated:
        _compile(function, inputs, storages, site, work, is_lean=True)
    wrapper, kernels, operators, has_constants = generated
    if has_constants:
        raise CompileError("the code holds constants, which only the stock interface can load")
    return lean.Source(wrapper, kernels, operators)


def link(pieces: Sequence[lean.Source], plan: lean.Plan | int, site: Site, path: Path) -> None:
    """Compile generated code into `path`, with the routines that it calls. `lean.build` explains `plan`."""
    source_of = functools.partial(_source_of, site=site)
    with site.cache.scratch() as work:
        lean.build(site.headers_from or site.cache, site.cpu, pieces, source_of, plan, work, path)


def _source_of(routine: Routine, site: Site) -> lean.Source:
    """It depends on no model, so it is generated once for a cache, or failing that for a process."""
    if (routine, site.cpu) not in _routines:
        make = functools.partial(_generated_routine, routine, site)
        modes = [str(torch.get_default_dtype()), torch.are_deterministic_algorithms_enabled()]
        key = digest([site.maker, repr(routine), site.cpu, modes])
        _routines[routine, site.cpu] = shelf.kept(site.headers_from or site.cache, key, make) if site.maker else make()
    return _routines[routine, site.cpu]


def _generated_routine(routine: Routine, site: Site) -> lean.Source:
    symbols = Symbols(_TYPICAL_SIZES, site.device)

    def function(*operands: Tensor) -> list[Tensor]:
        return [routine.compute(LANES[site.cpu], *operands)]

    settings = {**site.settings, **(_SERIAL if routine.is_generated else {})}
    with symbols.oblivious(), sums.without_cascades():
        inputs = [*map(symbols.tensor, routine.inputs())]
        source = generate(function, inputs, ["result"], site._replace(options={}, settings=settings))
    # Nothing checks a routine's conditions when it is called. Torch 2.16 notes one that all sizes meet.
    conditions = symbols.conditions()
    for sizes in itertools.product(_EXTREME_SIZES, repeat=len(_TYPICAL_SIZES)):
        if condition := first_broken(conditions, sizes):
            raise CompileError(f"{routine} serves only sizes with {condition}")
    return source


def _compile(
    function: Function, inputs: Sequence[Tensor], storages: Sequence[Hashable], site: Site, work: Path, is_lean: bool
) -> Path:
    def post_pass(graph: fx.Graph) -> None:
        if not is_lean and any(node.target in _OUR_OPERATORS for node in graph.nodes):
            raise CompileError("only the lean route has the operators that the passes have put in")
        for rewrite in site.post_passes:
            rewrite(graph)
        _separate_outputs(graph, storages)

    with inductor.aimed_at(site.cpu, toolchain.compiler()) as aiming:
        defaults = _OPTIONS | (_ON_CUDA if site.device.type == "cuda" else {})
        options = defaults | _checked(site.options) | dict(site.settings) | aiming
        options["aot_inductor.output_path"] = str(work / "stock.so")
        options["aot_inductor.embed_kernel_binary"] = site.device.type == "cuda"  # Otherwise they stay in `work`.
        options["post_grad_custom_post_pass"] = post_pass
        if is_lean:  # The library then calls these as C functions, and not through the dispatcher.
            options["aot_inductor.custom_ops_to_c_shims"] = {operator: [] for operator in _OUR_OPERATORS}
        return inductor.compile_library(as_module(function, inputs, len(storages)), inputs, options)


def as_module(function: Function, inputs: Sequence[Tensor], output_count: int) -> fx.GraphModule:
    """Inductor traces its argument again, so one node that calls `function` will do, and saves a trace."""
    graph = fx.Graph()
    placeholders = [graph.placeholder(f"input{index}") for index in range(len(inputs))]
    for placeholder, tensor in zip(placeholders, inputs, strict=True):
        placeholder.meta["val"] = tensor
    outputs = graph.call_function(function, (*placeholders,))
    graph.output(tuple(graph.call_function(operator.getitem, (outputs, index)) for index in range(output_count)))
    return fx.GraphModule({}, graph)


def memory_root(node: fx.Node) -> fx.Node:
    """The node that owns the memory of which `node` is a view."""
    while node.op == "call_function":
        source: Any = node.args[0] if node.args else None
        viewer = source if node.target is operator.getitem else node
        if not getattr(viewer.target, "is_view", False) and viewer.target is not torch.ops.aten._unsafe_view.default:
            break
        node = source
    return node


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    known = inductor.option_names() if options else set()
    for name in options:
        if name in _FIXED or name not in known:
            raise UsageError(f"options names {name!r}, which is {'fixed' if name in known else 'no Inductor option'}")
    return options


def _separate_outputs(graph: fx.Graph, storages: Sequence[Hashable]) -> None:
    """Inductor drops `x * 1`, and would then hand out an input's or a weight's own memory."""
    labels: dict[fx.Node, Hashable] = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    output = graph.output_node()
    results: list[Any] = [*output.args[0]]  # type: ignore[misc]
    for position, (node, label) in enumerate(zip(results, storages, strict=True)):
        if labels.setdefault(memory_root(node), label) != label:
            with graph.inserting_before(output):
                results[position] = graph.call_function(torch.ops.aten.clone.default, (node,))
            with node.meta["val"].fake_mode:
                results[position].meta["val"] = node.meta["val"].clone()
    output.args = (tuple(results),)
