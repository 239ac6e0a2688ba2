"""The export format: an uncompressed zip, with no pickle.

export.json                 the programs, and the name, dtype and shape of each weight
entries/<key>/<file>        each executable, as the cache holds it
weights.safetensors         what `state_dict()` has, unless it was left out
constants.safetensors       the other tensors that the model holds
"""

import collections
import contextlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import safetensors.torch
import torch
from torch import Tensor

from .. import settings
from ..arguments import tree
from ..errors import UsageError
from ..files import replacing
from ..notation import name_of

FORMAT = 2
FILE_NAME = "model.orchestrate"
"""Of an export in a directory."""
LISTING, WEIGHTS, CONSTANTS = "export.json", "weights.safetensors", "constants.safetensors"
File = settings.PathLike | IO[bytes]

_CHUNK = 1 << 20


class Record(collections.OrderedDict[Any, Any]):
    """Stands for a dict class of the model's, such as transformers' outputs: fields by name, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        is_position = isinstance(key, slice) or (isinstance(key, int) and key not in self)
        return (*self.values(),)[key] if is_position else super().__getitem__(key)


@contextlib.contextmanager
def writing(destination: File) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all."""
    if not isinstance(destination, (str, os.PathLike)):
        yield destination
        return
    try:
        with replacing(Path(destination)) as draft, draft.open("wb") as file:
            yield file
    except OSError as error:
        raise UsageError(f"cannot write {destination}: {error.strerror}") from error


def located(file: File) -> File:
    """The export in a directory, or `file` itself."""
    return Path(file, FILE_NAME) if isinstance(file, (str, os.PathLike)) and Path(file).is_dir() else file


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, since safetensors refuses tensors that share memory.
    dense = torch.contiguous_format
    return safetensors.torch.save({name: t.detach().cpu().clone(memory_format=dense) for name, t in tensors.items()})


def read_tensors(archive: zipfile.ZipFile, name: str) -> dict[str, Tensor]:
    """safetensors maps a file where it would copy bytes twice more, so the member becomes a temporary file."""
    with tempfile.NamedTemporaryFile() as file, archive.open(name) as member:
        shutil.copyfileobj(member, file, _CHUNK)
        file.flush()
        return safetensors.torch.load_file(file.name)


def encode_outline(outline: tree.Outline) -> Any:
    """A result's outline without the model's classes."""
    if type(outline) is int:
        return outline
    tag, kind = outline[:2]
    if tag == tree.TUPLE:
        fields = "size" if kind is torch.Size else getattr(kind, "_fields", getattr(kind, "__match_args__", None))
        return [tag, fields, [*map(encode_outline, outline[2])]]
    if tag == tree.BOX and all(isinstance(key, (str, int)) for key in outline[2]):
        base = (
            "list"
            if issubclass(kind, list)
            else "dict"
            if kind is dict
            else "record"
            if issubclass(kind, dict)
            else "object"
        )
        _, _, keys, items, names, attributes = outline
        return [tag, base, keys, [*map(encode_outline, items)], names, [*map(encode_outline, attributes)]]
    if tag == tree.VALUE and kind.__name__ in _VALUES:
        return [
            tag,
            kind.__name__,
            name_of(outline[2]) if kind is torch.dtype else str(outline[2]) if kind is torch.device else outline[2],
        ]
    if tag in (tree.SIZE, tree.AGAIN):
        return outline
    kind = type(kind.value) if tag == tree.OPAQUE else kind
    raise UsageError(f"the model returns a {kind.__name__}, which an export cannot hold")


def decode_outline(encoded: Any) -> tree.Outline:
    if type(encoded) is int:
        return encoded
    tag, kind = encoded[:2]
    if tag == tree.TUPLE:
        made = (
            tuple
            if kind is None
            else torch.Size
            if kind == "size"
            else collections.namedtuple("Result", kind, rename=True)
        )
        return tag, made, [*map(decode_outline, encoded[2])]
    if tag == tree.BOX:
        _, _, keys, items, names, attributes = encoded
        return tag, _BOXES[kind], keys, [*map(decode_outline, items)], names, [*map(decode_outline, attributes)]
    if tag == tree.VALUE:
        value = (
            getattr(torch, encoded[2])
            if kind == "dtype"
            else torch.device(encoded[2])
            if kind == "device"
            else encoded[2]
        )
        return tag, _VALUES[kind], value
    return encoded


_BOXES = {"list": list, "dict": dict, "record": Record, "object": SimpleNamespace}
_VALUES = {kind.__name__: kind for kind in (type(None), bool, int, float, complex, str, torch.dtype, torch.device)}
