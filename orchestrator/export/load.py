"""`orchestrator.load`: running an export, with neither the model's code nor a compiler."""

import contextlib
import json
import os
import re
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from ..acquire.autograd import with_strides
from ..acquire.executable import Executable
from ..acquire.request import differences, host_of, plain_description, torch_build
from ..arguments.call import Call, outline_arguments, require_no_foreign_modes
from ..cache import targets
from ..cache.store import DIGEST, FILE_NAME, read_entry
from ..capture.forward import autocast_dtypes
from ..compat import private
from ..dispatch.binding import Binding, Plan
from ..errors import CacheError, CacheMiss, Damaged, UsageError
from ..notation import name_of
from . import archive

Weights = Mapping[str, Tensor] | archive.File
_ENTRY_MEMBER = re.compile(f"entries/{DIGEST}/{FILE_NAME}")
_LARGEST_LISTING = 1 << 28
_MAX_BINDINGS = 1024


def load(source: archive.File, *, weights: Weights | None = None) -> LoadedModel:
    """Open what `export` wrote: a file, its directory or a buffer. An export runs native code, so trust its author.

    `weights` replaces those in the export, and is needed if it has none: a mapping, or a safetensors file or buffer.
    """
    try:
        with zipfile.ZipFile(archive.located(source)) as members:
            return LoadedModel(members, weights)
    except OSError as error:
        raise UsageError(f"cannot read the export {source}: {error.strerror}") from error
    except (
        zipfile.BadZipFile,
        KeyError,
        EOFError,
        json.JSONDecodeError,
        NotImplementedError,
        safetensors.SafetensorError,
    ) as error:
        raise Damaged(f"{source} is no export, or is truncated or damaged ({error})") from error


class LoadedModel:
    """Call it as the model was called. It computes no gradients."""

    def __init__(self, members: zipfile.ZipFile, weights: Weights | None) -> None:
        self._listing = listing = _read_listing(members)
        uses_gpu = any(targets.split(program["target"])[1] for program in listing["programs"])
        device = (
            torch.device("cuda", torch.cuda.current_device())
            if uses_gpu and torch.cuda.is_available()
            else torch.device("cpu")
        )
        host = host_of(device)
        best = targets.resolve("native", host)
        for program in listing["programs"]:
            if targets.rank(program["target"], host) is None:
                raise CacheError(f"the export is for target {program['target']}, but this machine runs {best}")
        if weights is None and not listing["has_weights"]:
            raise UsageError("the export was written with weights=False; give them as load(..., weights=...)")
        with torch.inference_mode(False):
            state = (
                archive.read_tensors(members, archive.WEIGHTS)
                if weights is None
                else {name: tensor.detach().clone() for name, tensor in self._checked(weights).items()}
            )
            self._tensors = archive.read_tensors(members, archive.CONSTANTS) | state
            for name, layout in listing["layouts"].items():
                tensor = self._tensors[name].to(device if layout["on_gpu"] else "cpu")
                self._tensors[name] = (
                    with_strides(tensor, layout["strides"]) if layout["strides"] else tensor.contiguous()
                )
        self.weights: Mapping[str, Tensor] = MappingProxyType({name: self._tensors[name] for name in state})
        """By their names in the model's `state_dict()`. A change in place takes effect on the next call."""
        self._executables = _open_entries(members, device, host)
        self._bindings: dict[Any, Binding] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outline, leaves = outline_arguments(args, kwargs)
        key = outline, private.modes(), (*map(Tensor.size, leaves.tensors),)
        binding = self._bindings.get(key)
        if binding and binding.places:
            leaves = outline_arguments(args, kwargs, binding.places)[1]
        if not binding or not binding.accepts(leaves):
            if len(self._bindings) >= _MAX_BINDINGS:
                self._bindings = {}
            binding = self._bindings[key] = self._bind(args, kwargs)
            leaves = outline_arguments(args, kwargs, binding.places)[1]
        with torch.no_grad() if torch.is_grad_enabled() else contextlib.nullcontext():
            return binding.rebuild(binding.run(leaves.tensors), leaves)

    def save_weights(self, destination: archive.File) -> None:
        """Write the weights as safetensors."""
        with archive.writing(destination) as file:
            file.write(archive.pack_tensors(self.weights))

    def load_weights(self, weights: Weights) -> None:
        """Replace the weights in place, from a mapping or from safetensors. If any is wrong, none is replaced."""
        with torch.no_grad():
            for name, tensor in self._checked(weights).items():
                self._tensors[name].copy_(tensor)

    def close(self) -> None:
        """Free the executables. It cannot be called afterwards."""
        self._executables, self._bindings = {}, {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _checked(self, weights: Weights) -> dict[str, Tensor]:
        """Names that the executables do not use are ignored, as a whole checkpoint has some."""
        given = weights if isinstance(weights, Mapping) else _read_safetensors(weights)
        checked = {}
        for name, dtype, shape, _ in self._listing["weights"]:
            found = [given[alias] for alias in (name, *self._listing["aliases"].get(name, ())) if alias in given]
            if not found:
                raise UsageError(f"weight `{name}` is missing")
            tensor = checked[name] = found[0]
            if not isinstance(tensor, Tensor) or tensor.is_meta or tensor.layout != torch.strided:
                raise UsageError(f"weight `{name}` is no dense tensor with values")
            if (name_of(tensor.dtype), [*tensor.shape]) != (dtype, shape):
                raise UsageError(
                    f"weight `{name}` is {name_of(tensor.dtype)} {[*tensor.shape]}; expected {dtype} {shape}"
                )
        return checked

    def _bind(self, args: Any, kwargs: Any) -> Binding:
        if not self._executables:
            raise UsageError("this export was closed; load it again")
        require_no_foreign_modes()
        for name, dtype, shape, _ in self._listing[
            "weights"
        ]:  # They are handed out, and `.data =` can change anything.
            tensor, strides = self._tensors[name], self._listing["layouts"][name]["strides"]
            is_laid_out = [*tensor.stride()] == strides if strides else tensor.is_contiguous()
            if (name_of(tensor.dtype), [*tensor.shape]) != (dtype, shape) or not is_laid_out:
                raise UsageError(f"weight `{name}` has been given another dtype, shape or layout")
        reasons: list[list[str]] = []
        for program in sorted(self._listing["programs"], key=lambda program: program["autocast"] != autocast_dtypes()):
            call = Call(self._listing["parameters"], args, kwargs, exact=program["strides"] is not None)
            call = call.loosened(program.get("loose", {}))
            call.orders = program.get("orders") or [None] * len(call.inputs)  # In format 1 all are contiguous.
            found = differences(program["signature"], call.signature(plain_description))
            if not found:
                captured = [self._tensors[name] for name in program["captured"]]
                shapes = [shape for _, _, shape in program["inputs"]]
                result = archive.decode_outline(program["result"])
                plan = Plan(shapes, program["conditions"], program["reads_layout"], captured, result, [])
                binding = Binding(self._executables[program["key"]], call, plan)
                strides = [[*tensor.stride()] for tensor in call.inputs] if call.exact else None
                if not binding.covers(call.inputs, call.leaves.numbers):
                    limits = f" with {' and '.join(program['conditions'])}" if program["conditions"] else ""
                    found = [f"shapes: cached {shapes}{limits}, got {call.shapes}"]
                elif strides != program["strides"] or not binding.can_lay_out(call.inputs):
                    found = ["the model depends on how its inputs lie in memory, and these lie otherwise"]
                else:
                    return binding
            reasons.append(found)
        nearest = min(reasons, key=len)
        raise CacheMiss(f"no executable in the export fits this call; the nearest differs in {'; '.join(nearest)}")


def _read_listing(members: zipfile.ZipFile) -> dict[str, Any]:
    assert members.fp
    size = members.fp.seek(0, os.SEEK_END)
    for member in members.infolist():
        name = member.filename
        if name not in (archive.LISTING, archive.WEIGHTS, archive.CONSTANTS) and not _ENTRY_MEMBER.fullmatch(name):
            raise Damaged(f"the export holds {name!r}, which is no part of one")
        # Nothing is compressed, so nothing can unpack to more than the file's own size.
        limit = min(size, _LARGEST_LISTING) if name == archive.LISTING else size
        if (
            member.compress_type != zipfile.ZIP_STORED
            or member.file_size > limit
            or not 0 <= member.header_offset < size
        ):
            raise Damaged(f"the export's {name} is compressed, or larger than it can be")
    if sum(member.file_size for member in members.infolist()) > size:
        raise Damaged("the export's members are larger than the export")
    listing: dict[str, Any] = json.loads(members.read(archive.LISTING))
    if listing["format"] not in range(1, archive.FORMAT + 1):
        raise CacheError(
            f"the export has format {listing['format']}, and this Orchestrate reads up to {archive.FORMAT}; upgrade it"
        )
    if listing["torch"] != torch_build():
        raise CacheError(
            f"the export is for torch {listing['torch']}, but this is {torch_build()}; export it again here"
        )
    return listing


def _open_entries(members: zipfile.ZipFile, device: torch.device, host: targets.Host) -> dict[str, Executable]:
    """A library must be a file to be opened, but need not stay one."""
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as folder:
        members.extractall(folder, [name for name in members.namelist() if _ENTRY_MEMBER.fullmatch(name)])
        return {path.name: Executable(read_entry(path), device, host) for path in Path(folder).glob("entries/*")}


def _read_safetensors(file: archive.File) -> dict[str, Tensor]:
    try:
        return (
            safetensors.torch.load_file(file)
            if isinstance(file, (str, os.PathLike))
            else safetensors.torch.load(file.read())
        )
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read weights from {file}: {error}") from error
