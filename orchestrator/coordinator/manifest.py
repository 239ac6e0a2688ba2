"""Manifests: `[[job]]` tables in a TOML file, or `[[tool.orchestrate.job]]` tables in a pyproject.toml."""

import tomllib
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..job import Job
from . import jobs

DEMO = Path(__file__).parent.with_name("demo.toml")


def find(folder: Path) -> Path | None:
    """The manifest that `folder` holds."""
    own, shared = folder / "orchestrate.toml", folder / "pyproject.toml"
    if own.exists():
        return own
    return shared if shared.exists() and _our_table(_load(shared)) is not None else None


def read(path: Path) -> list[Job]:
    """The jobs in the manifest at `path`, checked. Paths in it are relative to its folder."""
    document = _load(path)
    table = _our_table(document)
    if table is None:
        table = {} if path.name == "pyproject.toml" else document
    heading = "[[job]]" if table is document else "[[tool.orchestrate.job]]"
    if not isinstance(table, dict):
        raise UsageError(f"{path}: tool.orchestrate is no table; start each job with {heading}")
    try:
        jobs.refuse_unknown_keys(table, ["job"])
    except UsageError as error:
        raise UsageError(f"{path}: {error} (each job starts with {heading})") from None
    listed = table.get("job")
    if not listed or not isinstance(listed, list):
        raise UsageError(f"{path} lists no jobs; start each with {heading}, in double brackets")
    return [jobs.parse(fields, _place(path, number, fields), path.parent) for number, fields in enumerate(listed, 1)]


def _load(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, which TOML requires; save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: {jobs.TOO_DEEP}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _our_table(document: dict[str, Any]) -> Any:
    match document:
        case {"tool": {"orchestrate": table}}:
            return table
    return None


def _place(path: Path, number: int, fields: Any) -> str:
    match fields:
        case {"name": str(name)}:
            return f"{path}, job {number} ({name!r})"
    return f"{path}, job {number}"
