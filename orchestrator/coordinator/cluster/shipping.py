"""Taking the user's code to the nodes.

Ray's `working_dir` is one folder for a whole driver, and drops what git ignores, such as generated code. So the files
go in a zip, under their absolute paths, and a node unpacks that in a folder that stands for the caller's root.
"""

import io
import os
import zipfile
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from ...errors import UsageError
from ...job import Job
from ...timing.log import logger

LARGEST_FILE = 10_000_000
MOST_BYTES = 100_000_000
_INSTALLED = {"site-packages", "dist-packages"}


class Shipment(NamedTuple):
    archive: bytes
    import_paths: list[str]
    """The folders, on the caller's machine, in which it finds the shipped packages."""

    def unpack(self, root: Path) -> list[str]:
        """Gives what to put on the import path."""
        with zipfile.ZipFile(io.BytesIO(self.archive)) as archive:
            archive.extractall(root)
        return [f"{root}{path}" for path in self.import_paths]


def pack(jobs: Iterable[Job], cache: Path) -> Shipment:
    """Each job's directory, and its factory's folder or package if that lies elsewhere."""
    places: set[Path] = set()
    import_paths: set[str] = set()
    for directory, source in {(Path(os.path.normpath(job.directory)), job.source) for job in jobs}:
        places.add(directory)
        if source.endswith(".py"):
            places.add(_import_root(Path(os.path.normpath(directory / source))))
        else:
            package = _own_package(source.partition(".")[0])
            places.update(package)
            import_paths.update(str(place.parent) for place in package)
    sizes: dict[Path, int] = {}
    total = 0
    for place in sorted(places):
        for path in _contents(place, cache):
            if path not in sizes:
                sizes[path] = path.stat().st_size if path.is_file() else 0
                total += sizes[path] * (sizes[path] <= LARGEST_FILE)
            if total > MOST_BYTES:
                raise UsageError(
                    f"{place} takes the code for the cluster past {MOST_BYTES // 10**6} MB; "
                    "move the factories to a folder of their own, and make it the jobs' directory"
                )
    if large := [path for path, size in sizes.items() if size > LARGEST_FILE]:
        logger.warning("files over %d MB stay here: %d, such as %s", LARGEST_FILE // 10**6, len(large), large[0])
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in sorted(sizes.keys() - large):
            archive.write(path)
    return Shipment(packed.getvalue(), sorted(import_paths))


def moved(job: Job, root: Path) -> Job:
    """`job` as a node sees it, which has unpacked the shipment in `root`."""
    factory = f"{root}{job.factory}" if job.factory.startswith("/") else job.factory
    return replace(job, factory=factory, directory=f"{root}{os.path.normpath(job.directory)}")


def _import_root(file: Path) -> Path:
    """The folder from which a worker imports `file`."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _own_package(name: str) -> list[Path]:
    """Where the caller has a package, unless it is installed, as it must then be on the nodes too."""
    spec = None if name in ("orchestrator", "__main__") else find_spec(name)
    found = (spec.submodule_search_locations or [str(spec.origin)] * spec.has_location) if spec else []
    return [place for place in (Path(path).absolute() for path in found) if place.parent.name not in _INSTALLED]


def _contents(path: Path, cache: Path) -> Iterator[Path]:
    """`path` and all that is in it, but for hidden files, which may hold secrets, and what is plainly not code."""
    if not os.access(path, os.R_OK) or not (path.is_file() or path.is_dir()):
        return
    yield path
    for child in path.iterdir() if path.is_dir() else ():
        is_loop = child.is_symlink() and path.resolve().is_relative_to(os.path.realpath(child))
        is_environment = any(os.path.lexists(child / marker) for marker in ("pyvenv.cfg", "conda-meta"))
        if not (
            child.name.startswith(".") or child.name == "__pycache__" or child == cache or is_loop or is_environment
        ):
            yield from _contents(child, cache)
