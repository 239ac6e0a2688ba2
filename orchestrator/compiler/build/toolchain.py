"""The C++ compiler, its flags, and the precompiled headers that all builds share.

Precompiling the headers costs as much as parsing them five times. So a cache's first builds parse them, and only a
cache that goes on building gets precompiled ones, which are made while the model is traced. Run as a program, this
file makes them.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from ...cache import targets
from ...cache.store import Cache, digest, newest_first, remove
from ...errors import CompileError, CompilerMissing

_HERE = Path(__file__).parent
_VECTOR_MACROS = {"x86-64-v3": ["-DCPU_CAPABILITY_AVX2"], "x86-64-v4": ["-DCPU_CAPABILITY_AVX512"]}
_COMMON = ["-std=c++20", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-fno-gnu-unique", "-DNDEBUG"]
_COMMON += ["--param=ggc-min-heapsize=524288"]  # In kilobytes. Below this, g++ spends no time collecting garbage.
_COMMON += ["-DTORCH_INDUCTOR_CPP_WRAPPER", "-DSTANDALONE_TORCH_HEADER", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
# The kernels get the arithmetic that Inductor asks for. The wrapper only calls them, and optimising it takes seconds.
_KERNEL_FLAGS = ["-O3", "-fopenmp", "-fno-trapping-math", "-ffp-contract=off", "-fno-tree-loop-vectorize"]
_KERNEL_FLAGS += ["-fwrapv"]  # Integers wrap around in eager, and hashes rely on it.
_KERNEL_FLAGS += ["-fschedule-insns", "-fsched-pressure"]  # Inductor loads all operands first, which spills a tile.
UNITS = {"kernels": _KERNEL_FLAGS, "wrapper": ["-O0"]}

# Runs a command, and ends it with all its children as soon as standard input closes, which it does when we die. The
# parent-death signal would leave cc1plus running.
_LIFELINE = (
    'exec 3<&0; "$@" & job=$!; (read -r _ <&3; kill 0) >&- 2>&- & wait $job; status=$?; kill $!; wait; exit $status'
)

# The headers take 230 MB.
_ROOM_FOR_HEADERS = 300_000_000

_BUILDS_BEFORE_PRECOMPILING = 5

_warming: dict[tuple[int, Path], subprocess.Popen[str]] = {}


def compiler() -> str:
    name = os.environ.get("CXX") or "g++"
    if not (path := shutil.which(name)):
        raise CompilerMissing(
            f"compiling needs a C++ compiler, and `{name}` is not on the PATH; install one "
            "(Debian and Ubuntu: `apt-get install g++`; Fedora: `dnf install gcc-c++`), or name it in CXX"
        )
    return path


@functools.cache
def is_gcc(path: str) -> bool:
    return b"Free Software Foundation" in subprocess.run([path, "--version"], capture_output=True).stdout


@functools.cache
def torch_folder() -> Path:
    spec = find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent


def command(unit: str, cpu: str) -> list[str]:
    """The start of the command that compiles one of `UNITS`, or its header."""
    include = [f"-I{torch_folder() / 'include'}", f"-fmacro-prefix-map={torch_folder()}=torch"]
    return [compiler(), *_COMMON, *UNITS[unit], f"-march={cpu}", *_VECTOR_MACROS.get(cpu, ()), *include]


def start(arguments: Sequence[object]) -> subprocess.Popen[str]:
    pipe = subprocess.PIPE
    line = ["/bin/sh", "-c", _LIFELINE, "sh", *map(str, arguments)]
    return subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, process_group=0, errors="replace")


@contextlib.contextmanager
def running(*commands: Sequence[object], doing: str = "the C++ compiler") -> Iterator[None]:
    """Run commands side by side with each other and with the block, at whose end they are waited for."""
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(start(arguments)) for arguments in commands]
        yield
        for process in processes:
            assert process.stdout
            output = process.stdout.read()
            if process.wait():
                raise CompileError(f"{doing} failed:\n{output[:4000]}")


def run(*commands: Sequence[object], doing: str = "the C++ compiler") -> None:
    with running(*commands, doing=doing):
        pass


def warm_up(cache: Cache, target: str) -> None:
    """Start precompiling the headers, if they are due. It returns at once."""
    cpu, gpu = targets.split(targets.resolve(target, targets.this_host()))
    with contextlib.suppress(CompilerMissing):  # Without a compiler, a trace may still find its executable.
        if not gpu:  # A build for a GPU takes the stock route, which uses none of these headers.
            _start_building(cache, cpu)


@contextlib.contextmanager
def compiling(sources: Sequence[Path], headers: Path, cpu: str) -> Iterator[None]:
    """Compile each `<unit>.<anything>.cpp` to an object beside it, while the block runs."""

    def commands(folder: Path) -> Iterator[list[object]]:
        for source in sources:
            unit = source.name.partition(".")[0]
            yield [*command(unit, cpu), "-include", folder / f"{unit}.h", "-c", source, "-o", source.with_suffix(".o")]

    with contextlib.ExitStack() as stack:
        stack.enter_context(running(*commands(headers)))
        yield
        try:
            stack.close()
        except CompileError:
            if headers == _HERE or _is_whole(headers):
                raise
            run(*commands(_HERE))  # Somebody has removed the precompiled headers meanwhile.


def can_spare_a_source(headers: Path) -> bool:
    """Each source parses plain headers anew, which takes a second. That pays only on a core that has no other work."""
    if headers != _HERE:
        return True
    with contextlib.suppress(OSError):
        running_now = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
        return running_now < len(os.sched_getaffinity(0))
    return False


def headers_for_a_build(cache: Cache, cpu: str) -> Path:
    """The folder that holds `<unit>.h`: precompiled, once any builder is done, or else plain."""
    folder = _start_building(cache, cpu)
    if builder := _warming.pop((os.getpid(), folder), None):
        with builder:
            assert builder.stdout
            builder.stdout.read()
            builder.wait()
    with contextlib.suppress(OSError):
        if _is_whole(folder):
            os.utime(folder)  # Eviction reads this time.
        else:
            (cache.make_folder(_tally(folder)) / os.urandom(8).hex()).touch()
    return folder if _is_whole(folder) else _HERE


def _start_building(cache: Cache, cpu: str) -> Path:
    """The folder where the precompiled headers are, or would be."""
    folder = _folder(cache, cpu)
    builder = _warming.get((os.getpid(), folder))
    if _is_whole(folder) or (builder and builder.poll() is None):
        return folder
    is_due = len(newest_first(_tally(folder))) >= _BUILDS_BEFORE_PRECOMPILING
    if is_due and _has_room(cache.toolchains) and is_gcc(compiler()):
        _warming[os.getpid(), folder] = start([sys.executable, "-P", "-m", __name__, cache.root, cpu])
    return folder


def _tally(folder: Path) -> Path:
    """A folder with an empty file for each build that has had to do without the headers in `folder`."""
    return folder.with_name(digest([folder.name, "builds"]))


def _is_whole(folder: Path) -> bool:
    return all(os.access(folder / f"{unit}{suffix}", os.R_OK) for unit in UNITS for suffix in (".h", ".h.gch"))


def _has_room(folder: Path) -> bool:
    try:
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= _ROOM_FOR_HEADERS
    except FileNotFoundError:  # It was removed just now.
        return False


def _folder(cache: Cache, cpu: str) -> Path:
    stamps = [Path(compiler()).stat().st_mtime_ns, (torch_folder() / "version.py").read_text()]
    headers = [path.read_text() for path in sorted(_HERE.glob("*.h"))]
    return cache.toolchains / digest([stamps, headers, [command(unit, cpu) for unit in UNITS]])


def _precompile(cache: Cache, cpu: str) -> None:
    from ...cache.lock import Lock  # Slow to import, and needed only here.

    folder = _folder(cache, cpu)
    lock = Lock(cache, f"toolchain-{folder.name}")
    lock.acquire()
    if not _is_whole(folder):
        remove(folder)  # A cleaner of temporary files may have left a part of it.
        with cache.scratch() as scratch:
            for header in _HERE.glob("*.h"):  # g++ reads these if it cannot use the precompiled ones.
                shutil.copy(header, scratch)
            run(
                *(
                    [*command(unit, cpu), "-xc++-header", _HERE / f"{unit}.h", "-o", scratch / f"{unit}.h.gch"]
                    for unit in UNITS
                )
            )
            for path in scratch.iterdir():
                path.chmod(cache.file_mode)
            shutil.move(scratch, cache.make_folder(cache.toolchains) / folder.name)
        remove(_tally(folder))  # Otherwise a cache whose cap evicts the headers would make them anew for every build.
    lock.release()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the scratch folder goes too.
    _precompile(Cache(sys.argv[1]), sys.argv[2])
