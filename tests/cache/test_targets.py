"""Which executables a machine may open."""

import subprocess

import pytest

from orchestrator import UsageError
from orchestrator.cache.targets import Host, cpu_levels, rank, resolve, this_host

NEHALEM = {"cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3"}
HASWELL = NEHALEM | {"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"}
AVX512 = {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}
V3 = Host(cpu_levels("x86_64", HASWELL))
HOPPER = V3._replace(gpu="sm_90")


@pytest.mark.parametrize(
    ("machine", "flags", "best"),
    [
        ("x86_64", set(), "x86-64"),
        ("x86_64", NEHALEM, "x86-64-v2"),
        ("x86_64", HASWELL, "x86-64-v3"),
        ("x86_64", HASWELL | AVX512, "x86-64-v4"),
        ("x86_64", HASWELL - {"fma"} | AVX512, "x86-64-v2"),
        ("aarch64", set(), "aarch64"),
    ],
)
def test_a_level_needs_all_of_its_flags_and_those_below(machine, flags, best):
    assert cpu_levels(machine, flags)[-1] == best


def test_this_host_agrees_with_the_dynamic_loader():
    told = subprocess.run(["sh", "-c", "ld.so --help"], capture_output=True, text=True).stdout
    if "x86-64-v2" not in told:
        pytest.skip("no ld.so here that lists x86-64 levels")
    supported = {line.split()[0] for line in told.splitlines() if "x86-64-v" in line and "supported" in line}
    assert set(this_host().levels) == supported | {"x86-64"}


@pytest.mark.parametrize(
    ("target", "host", "resolved"),
    [
        ("native", V3, "x86-64-v3"),
        ("x86-64-v4", V3, "x86-64-v4"),
        ("native", HOPPER, "x86-64-v3+sm_90"),
        ("sm_80", HOPPER, "x86-64-v3+sm_80"),
        ("x86-64-v2+sm_100", V3, "x86-64-v2+sm_100"),
    ],
)
def test_what_a_target_leaves_open_comes_from_the_host(target, host, resolved):
    assert resolve(target, host) == resolved


@pytest.mark.parametrize("target", ["", "avx2", "x86-64-v5", "+sm_90", "nativesm_90", "x86-64-v3+", "../x", None])
def test_an_unknown_target_lists_the_known(target):
    with pytest.raises(UsageError, match="x86-64-v4"):
        resolve(target, V3)


def test_a_host_prefers_the_highest_level_that_it_runs():
    assert rank("x86-64-v3", V3) > rank("x86-64-v2", V3) > rank("x86-64", V3)
    assert rank("x86-64-v3+sm_90", HOPPER) > rank("x86-64-v2+sm_90", HOPPER)


@pytest.mark.parametrize(
    ("target", "host"),
    [("x86-64-v4", V3), ("aarch64", V3), ("x86-64-v3+sm_90", V3), ("x86-64-v3+sm_80", HOPPER), ("x86-64-v3", HOPPER)],
)
def test_a_host_refuses_what_it_cannot_run(target, host):
    assert rank(target, host) is None
