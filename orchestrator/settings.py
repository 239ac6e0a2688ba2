"""Settings: an argument wins over `ORCHESTRATE_<NAME>`, which wins over the default. No file holds any."""

import os
import re
from pathlib import Path

from .errors import UsageError

PathLike = str | os.PathLike[str]

_SIZE = r"(?i)(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?"


def environment(name: str) -> str | None:
    """`ORCHESTRATE_<name>`. An empty value counts as unset."""
    return os.environ.get(f"ORCHESTRATE_{name}", "").strip() or None


def job_name() -> str | None:
    """The name of the job that this process works on. It is UTF-8, since the locale's encoding may lack its letters."""
    return os.environb.get(b"ORCHESTRATE_JOB", b"").decode(errors="replace").strip() or None


def set_job_name(name: str) -> None:
    os.environb[b"ORCHESTRATE_JOB"] = name.replace("\0", " ").encode(errors="replace")


def cache_dir(given: PathLike | None = None) -> Path:
    if chosen := given or environment("CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return default_cache_dir()


def default_cache_dir() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    try:
        # The XDG specification says to ignore a relative path.
        return (base if base.is_absolute() else Path.home() / ".cache") / "orchestrate"
    except RuntimeError:
        raise UsageError("this user has no home directory to keep a cache in; set ORCHESTRATE_CACHE_DIR") from None


def on_miss(given: str | None = None) -> str:
    return _choice("on_miss", given, ("compile", "error", "eager")) or "compile"


def log_level() -> str | None:
    return _choice("log", None, ("debug", "info", "warning", "error"))


def lock_timeout() -> float:
    """Seconds to wait for another process's compile before building as well."""
    return _seconds("LOCK_TIMEOUT", 600)


def node_timeout() -> float:
    """Seconds that a job on Ray waits for a node that can build it."""
    return _seconds("NODE_TIMEOUT", 120)


def max_size(given: str | None = None) -> int:
    """The cap on the cache, in bytes. `GB` is 1000 MB, and `GiB` is 1024 MiB."""
    text = given or environment("MAX_SIZE") or "10GB"
    if not (match := re.fullmatch(_SIZE, text)):
        source = "the size" if given else "ORCHESTRATE_MAX_SIZE"
        raise UsageError(f"{source} is {text!r}; expected a size, such as 500MB or 10GB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * float(1024 if binary else 1000) ** power)


def remote() -> str | None:
    """The remote tier's address."""
    url = environment("REMOTE")
    if url and not re.fullmatch(r"(s3|gs|az)://[\w.-]+(/(?!\.\.?(/|$))[\w.=+-]+)*/?", url, re.ASCII):
        # The value is not repeated, since a wrong one may well hold a password.
        raise UsageError(
            "ORCHESTRATE_REMOTE is not of the form s3://bucket/prefix, gs://bucket/prefix or az://container/prefix; "
            "credentials go in the AWS_*, GOOGLE_* or AZURE_* variables"
        )
    return url


def _seconds(name: str, default: int) -> float:
    text = environment(name) or str(default)
    if not text.replace(".", "", 1).isdecimal():
        raise UsageError(f"ORCHESTRATE_{name} is {text!r}; expected seconds, such as {default}")
    return float(text)


def _choice(name: str, given: str | None, choices: tuple[str, ...]) -> str | None:
    value = given or environment(name.upper())
    if value is None:
        return None
    if str(value).lower() not in choices:
        source = name if given else f"ORCHESTRATE_{name.upper()}"
        raise UsageError(f"{source} is {value!r}; expected one of {', '.join(choices)}")
    return value.lower()
