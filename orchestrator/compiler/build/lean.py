"""The lean route: compile the kernels and the one function that AOTInductor generates, without its boilerplate.

It reads Inductor's generated source, so it runs only on the releases that it has been tested with.
"""

import functools
import gc
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...cache.store import Cache
from ...compat import codegen
from ...errors import CompileError
from ...timing.log import logger
from . import loops, toolchain
from .routines import Routine, called_in, in_order_of_cost, tuned, with_calls

_DECLARATION = re.compile(r'^(?:CACHE_TORCH_\w+\(\w+\);|extern "C" +void +\w+\([^)]*\);)', re.MULTILINE)
_RUN = re.compile(r"^void AOTInductorModel::run_impl\(.*^} // AOTInductorModel::run_impl", re.MULTILINE | re.DOTALL)
# Our guards replace torch's checks of the inputs, and only a GPU has a table of kernels. The check of the sizes and
# strides of what ATen returns is always made: where they are not as traced, the kernels would read wrong numbers.
_CHECKING = "if (_check_aoti_runtime_check_inputs_env())"
_OTHER_CHECK = rf'{re.escape(_CHECKING)}(?!.*assert_size_stride\(.*"torch\.ops\.(?!orchestrate\.tiled_))'
_NEEDLESS = re.compile(rf"^.*(?:__check_inputs_outputs|auto& kernels|{_OTHER_CHECK}).*$", re.MULTILINE)
_PREFIX = "#include <torch/csrc/inductor/cpp_prefix.h>"
_RUN_NAME = "void AOTInductorModel::run_impl("
_PARAMETERS = "AtenTensorHandle* inputs, AtenTensorHandle* outputs, void* stream, AOTIProxyExecutorHandle proxy"
_PIECE = "&AOTInductorModel::run_piece"
_KERNEL_NAME = re.compile(r"\bcpp_fused")
_CALL_BY_NAME = re.compile(r"aoti_torch_proxy_executor_call_function\(\s*proxy_executor,\s*")
_WORTH_A_SOURCE = 30_000
"""g++ takes about half a second for this many characters of kernels."""


class Source(NamedTuple):
    """What AOTInductor generates for one function."""

    wrapper: str
    kernels: str
    operators: str | None
    """The JSON in which the runner looks up the operators that have no C shim."""


class Call(NamedTuple):
    """One stage. Its tensors lie in numbered slots: the library's inputs, and then each stage's outputs in turn."""

    piece: int
    inputs: list[int]
    output_count: int


class Plan(NamedTuple):
    input_count: int
    calls: list[Call]
    outputs: list[int]


def can_build(cpu: str, device: torch.device) -> bool:
    if device.type != "cpu" or not cpu.startswith("x86") or not toolchain.is_gcc(toolchain.compiler()):
        return False
    if obstacle := codegen.obstacle():
        _warn_once(obstacle)
    return not obstacle


@functools.cache
def _warn_once(obstacle: str) -> None:
    logger.warning("%s; compiles take AOTInductor's stock route, which is several times slower", obstacle)


def build(
    cache: Cache,
    cpu: str,
    pieces: Sequence[Source],
    generate: Callable[[Routine], Source],
    plan: Plan | int,
    work: Path,
    path: Path,
) -> None:
    """Build into `path` a library that calls `pieces` as `plan` says, or that is one piece with `plan` outputs.

    g++ starts on the kernels that there are while the last routine is being generated.
    """
    routines = in_order_of_cost(routine for piece in pieces for routine in called_in(piece.wrapper))
    generated = {number: routine for number, routine in enumerate(routines, len(pieces)) if routine.is_generated}
    sources = [*pieces, *map(generate, routines[:-1])]
    headers = toolchain.headers_for_a_build(cache, cpu)
    is_long = sum(len(source.kernels) for source in sources) >= _WORTH_A_SOURCE
    early = len(sources) if routines and is_long and toolchain.can_spare_a_source(headers) else 0
    first = [_written(work / "kernels.first.cpp", _kernels(sources, 0, generated))] if early else []
    with toolchain.compiling(first, headers, cpu):
        sources += map(generate, routines[-1:])
        wrapper, listing = _wrapper(sources, routines, plan)
        kernels = _kernels(sources[early:], early, generated)
        rest = [_written(work / "kernels.cpp", kernels), _written(work / "wrapper.cpp", wrapper)]
        with toolchain.compiling(rest, headers, cpu):
            gc.collect(1)  # The collector's first pass over all that lowering has made would otherwise come after g++.
    shutil.move(_linked([source.with_suffix(".o") for source in (*first, *rest)], work), path)
    if listing["nodes"]:  # The runner looks for this file beside the library.
        path.with_suffix(".json").write_text(json.dumps(listing), encoding="utf-8")


def _with_own_names(text: str, number: int) -> str:
    """Each piece numbers its kernels from 0."""
    return _KERNEL_NAME.sub(rf"piece{number}_\g<0>", text)


def _kernels(sources: Sequence[Source], first_number: int, generated: Mapping[int, Routine]) -> str:
    texts = []
    for number, source in enumerate(sources, first_number):
        routine = generated.get(number)
        text = tuned(routine, source.kernels) if routine else loops.shared_only_if_long(source.kernels)
        texts.append(_with_own_names(text, number))
    return "\n".join(texts).replace(_PREFIX, "")


def _wrapper(sources: Sequence[Source], routines: Sequence[Routine], plan: Plan | int) -> tuple[str, dict[str, Any]]:
    """The C++, and the operators that it calls by name. `sources` has the pieces, and then the routines."""
    piece_count = len(sources) - len(routines)
    numbers = {routine: number for number, routine in enumerate(routines, piece_count)}
    owners = {number: "Routine" for routine, number in numbers.items() if routine.is_generated}
    declarations, functions = [], []
    listing: dict[str, Any] = {"nodes": []}
    for number, piece in enumerate(sources):
        declared, run = _essentials(_with_own_names(piece.wrapper, number))
        # Each piece numbers its calls by name from 0.
        run = with_calls(_CALL_BY_NAME.sub(rf"\g<0>{len(listing['nodes'])} + ", run), numbers)
        head = f"template <> void {owners.get(number, 'AOTInductorModel')}::run_piece<{number}>("
        declarations += [*declared, f"{head}{_PARAMETERS});"]
        functions.append(run.replace(_RUN_NAME, head, 1))
        if piece.operators:
            own = json.loads(piece.operators)
            listing = own | {"nodes": listing["nodes"] + own["nodes"]}
    return "\n".join([*dict.fromkeys(declarations), *functions, *_entry_point(plan, piece_count)]), listing


def _entry_point(plan: Plan | int, piece_count: int) -> list[str]:
    if isinstance(plan, int):
        output_count, body = plan, ["run_piece<0>(inputs, outputs, stream, proxy);"]
    else:
        output_count = len(plan.outputs)
        body = [
            f"static const Piece pieces[] = {{{', '.join(f'{_PIECE}<{number}>' for number in range(piece_count))}}};",
            f"static const int plan[] = {{{', '.join(map(str, _as_numbers(plan)))}}};",
            "run_stages(pieces, plan, inputs, outputs, stream, proxy);",
        ]
    return [f"const size_t output_count = {output_count};", f"{_RUN_NAME}{_PARAMETERS}) {{", *body, "}"]


def _as_numbers(plan: Plan) -> list[int]:
    """The plan as `run_stages` in `wrapper.h` reads it. The last use of a slot is negative, and empties it."""
    numbers = [plan.input_count, plan.input_count + sum(call.output_count for call in plan.calls), len(plan.calls)]
    last_uses = {}
    for head, slots in [
        *(((c.piece, len(c.inputs), c.output_count), c.inputs) for c in plan.calls),
        ((), plan.outputs),
    ]:
        numbers += head
        for slot in slots:
            last_uses[slot] = len(numbers)
            numbers.append(slot)
    for slot, at in last_uses.items():
        numbers[at] = ~slot
    return numbers


def _essentials(wrapper: str) -> tuple[list[str], str]:
    """The declarations that the generated function needs, and that function."""
    if not (run := _RUN.search(wrapper)):
        raise CompileError("AOTInductor's wrapper has no run_impl")
    return _DECLARATION.findall(wrapper, 0, run.start()), _NEEDLESS.sub("", run[0]).replace(_CHECKING, "")


def _written(source: Path, text: str) -> Path:
    source.write_text(f'#line 1 "{source.name}"\n{text}', encoding="utf-8")  # The library must hold no path of ours.
    return source


def _linked(objects: Sequence[Path], work: Path) -> Path:
    library, stub = work / "lean.so", work / "stub.so"
    # Reading libtorch_cpu's symbols would take most of the link's time, and the library needs only its name.
    named = ["-Wl,-soname,libtorch_cpu.so", "-xc++", os.devnull]
    toolchain.run([toolchain.compiler(), "-shared", "-nostdlib", *named, "-o", stub])
    libraries = ["-Wl,--push-state,--no-as-needed", stub, "-Wl,--pop-state"]
    libraries += [f"-L{toolchain.torch_folder() / 'lib'}", "-lc10", "-fopenmp"]
    toolchain.run([toolchain.compiler(), "-shared", "-s", *objects, *libraries, "-o", library])
    return library
