"""Writing an export."""

import json
import zipfile
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..acquire.request import list_weights, named_weights, torch_build
from ..arguments import tree
from ..arguments.call import parameter_names
from ..cache.store import ENTRY_FILE, Entry, read_entry
from ..details import Details
from ..dispatch.binding import Binding
from ..dispatch.split import Split
from ..errors import CacheError, CompileError, Damaged, UsageError
from ..timing.log import logger
from . import archive


def export(split: Split, destination: archive.File, weights: bool = True) -> None:
    """Write the inference executables that fit the model as it is now, to a file, a directory or a buffer.

    Without `weights`, what `state_dict()` has is left out, and is given to `load` instead.
    """
    engine = split.root.engine
    bindings = [binding for binding in engine.bindings() if _is_whole_inference(binding) and _is_current(binding)]
    # What was prepared on the meta device may have failed its check since, here or in another process.
    bindings = [binding for binding in bindings if not _details(binding).is_wrong]
    if not bindings:
        for fallback in split.root.fallbacks.values():
            raise CompileError(f"an export needs one graph, but {fallback.reason}")
        raise UsageError(
            "there is nothing to export: call or prepare the model, as it is now, under torch.no_grad() first"
        )
    held = {id(tensor): tensor for binding in bindings for tensor in binding.plan.captured}
    aliases = defaultdict(list)
    for name, tensor in named_weights(engine.model).items():
        if id(tensor) in held:
            aliases[id(tensor)].append(name)
    names = {identity: found[0] for identity, found in aliases.items()}
    names |= {identity: f"<constant {index}>" for index, identity in enumerate(held) if identity not in names}
    tensors = {name: held[identity] for identity, name in names.items()}
    state = engine.model.state_dict(keep_vars=True)
    groups = {
        archive.WEIGHTS: {name: tensor for name, tensor in tensors.items() if state.get(name) is tensor},
        archive.CONSTANTS: {name: tensor for name, tensor in tensors.items() if state.get(name) is not tensor},
    }
    entries = {binding.executable.key: _entry(binding) for binding in bindings}
    listing = {
        "format": archive.FORMAT,
        "torch": torch_build(),
        "model": type(engine.model).__name__,
        "parameters": parameter_names(engine.model.forward),
        "weights": list_weights(groups[archive.WEIGHTS]),
        "has_weights": weights,
        "aliases": {found[0]: found[1:] for found in aliases.values() if found[1:]},
        "layouts": {name: _layout(tensor) for name, tensor in tensors.items()},
        "programs": [_program(binding, entries[binding.executable.key], names) for binding in bindings],
    }
    if not weights:
        del groups[archive.WEIGHTS]
    if meta := [name for group in groups.values() for name, tensor in group.items() if tensor.is_meta]:
        raise UsageError(f"`{meta[0]}` is on the meta device, so it has no values to export; see weights=False")
    with archive.writing(archive.located(destination)) as file, zipfile.ZipFile(file, "w") as members:
        members.writestr(archive.LISTING, json.dumps(listing))
        for entry in entries.values():
            for name in (ENTRY_FILE, *entry.files):
                members.writestr(f"entries/{entry.key}/{name}", (entry.folder / name).read_bytes())
        for name, group in groups.items():
            members.writestr(name, archive.pack_tensors(group))


def _is_current(binding: Binding) -> bool:
    """The guard of the weights also tells whether `inference_mode` is on, which makes no difference to an export."""
    return any(torch.inference_mode(is_on)(binding.is_current)() for is_on in (False, True))


def _is_whole_inference(binding: Binding) -> bool:
    executable = binding.executable
    return binding.entry != "past hooks" and not executable.is_promise and not executable.details.gradients


def _details(binding: Binding) -> Details:
    """Only the cache knows of another process's check, and only this process knows of its own in a read-only cache."""
    details = binding.executable.details
    return Details.read(_entry(binding).details) if details.awaits_check else details


def _entry(binding: Binding) -> Entry:
    try:
        return read_entry(binding.executable.entry.folder)
    except Damaged as error:
        raise CacheError(f"an executable has left the cache ({error}); close(), prepare again and export") from error


def _layout(tensor: Tensor) -> dict[str, Any]:
    return {"strides": None if tensor.is_contiguous() else tensor.stride(), "on_gpu": tensor.is_cuda}


def _program(binding: Binding, entry: Entry, names: dict[int, str]) -> dict[str, Any]:
    plan = binding.plan
    if plan.assignments:
        name = plan.assignments[0].name
        raise UsageError(f"an export cannot assign the buffer `{name}`; change it in place, with `copy_`")
    has_objects = "an object" in binding.listing["signature"].values()
    parts = [part for _, part in tree.walk(plan.result, "") if type(part) is not int]
    if plan.updates or has_objects or (binding.listing["has_boxes"] and any(part[0] == tree.AGAIN for part in parts)):
        raise UsageError(
            "an export can hold no call that takes an arbitrary object, or changes or returns a container that it takes"
        )
    details = _details(binding)
    if details.awaits_check:
        logger.warning("entry %s is exported, though no real call has checked it; call the model once", entry.key[:6])
    inputs = zip(binding.listing["inputs"], plan.shapes, strict=True)
    return binding.listing | {
        "key": entry.key,
        "target": entry.target,
        "check": details.check,
        "caution": details.caution,
        "inputs": [(*named, shape) for named, shape in inputs],
        "conditions": [*dict.fromkeys([*binding.executable.details.conditions, *plan.conditions])],
        "reads_layout": plan.reads_layout,
        "captured": [names[id(tensor)] for tensor in plan.captured],
        "result": archive.encode_outline(plan.result),
    }
