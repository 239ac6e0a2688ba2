"""The key cannot go stale, and a library that this system cannot open is a miss."""

import shutil
from pathlib import Path

import pytest
import torch
from support.models import checked, mlp, statuses

import orchestrator
from orchestrator.acquire.revision import REVISION, revision_of
from orchestrator.cache.store import ENTRY_FILE, Cache, seal_entry


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("capture/replay.py", True),
        ("compiler/trace/tracer.py", True),
        ("compiler/build/wrapper.h", True),
        ("compiler/build/a_new_file.py", True),
        ("compat/private.py", True),
        ("api/update.py", True),
        ("cli/progress.py", False),
        ("cache/upkeep.py", False),
    ],
)
def test_the_revision_follows_the_source_that_decides_an_entry(tmp_path, file, counts):
    copy = shutil.copytree(Path(orchestrator.__file__).parent, tmp_path / "elsewhere")
    assert revision_of(copy) == REVISION
    with (copy / file).open("a") as source:
        source.write("\n")
    assert (revision_of(copy) != REVISION) == counts


def need_a_newer_glibc(key):
    """Make the entry what a newer system would have built."""
    entry = Cache().entry(key)
    (library,) = entry.folder.glob("*.so")
    content = library.read_bytes()
    library.unlink()
    library.write_bytes(content.replace(b"GLIBC_2.", b"GLIBC_9."))
    (entry.folder / ENTRY_FILE).unlink()
    seal_entry(entry.folder, key, entry.target, entry.compile_time, entry.details)


def test_a_library_that_cannot_be_opened_is_a_miss_and_both_builds_stay(inference):
    model, x = mlp(), torch.randn(2, 4)
    with orchestrator.compile(model) as fast:
        foreign = fast.prepare(x).key
    need_a_newer_glibc(foreign)
    with pytest.raises(orchestrator.CacheMiss, match=r"cannot open its library.*GLIBC_9"):
        orchestrator.compile(model, on_miss="error")(x)
    (own,) = checked(model, x).outcomes
    assert (own.status, "GLIBC_9" in own.reason) == ("compiled", True)
    assert statuses(checked(model, x)) == ["loaded"]
    assert {path.name for path in Cache().entries.iterdir()} == {foreign, own.key}
