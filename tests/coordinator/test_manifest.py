"""From manifests to work. No process is started."""

import functools
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from orchestrator import Job, UsageError, compile_all
from orchestrator.coordinator import jobs, manifest

CHECKOUT = Path(__file__).parents[2]
JOB = '[[job]]\nfactory = "models.py:encoder"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "models.py").touch()
    monkeypatch.chdir(tmp_path)


def read(text, name="orchestrate.toml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return manifest.read(Path(name))


def test_every_key(tmp_path):
    text = """
        name = "é"
        params = { size = "small" }
        matrix = { batch = [1, 8] }
        mode = "step"
        ranks = 2
        dynamic = { ids = { 0 = "batch", 1 = "seq" } }
        target = "x86-64-v3"
        options = { max_autotune = true }
        accumulate = 3
        iterations = 4
        timeout = 5
    """
    assert read(JOB + text) == [
        Job(
            "models.py:encoder",
            name="é",
            params={"size": "small"},
            matrix={"batch": [1, 8]},
            mode="step",
            ranks=2,
            dynamic={"ids": {0: "batch", 1: "seq"}},
            target="x86-64-v3",
            options={"max_autotune": True},
            accumulate=3,
            iterations=4,
            timeout=5,
            directory=str(tmp_path),
        )
    ]


def test_paths_are_relative_to_the_manifest(tmp_path, monkeypatch):
    expected = read(JOB)
    monkeypatch.chdir("/")
    assert manifest.read(tmp_path / "orchestrate.toml") == expected


def test_a_manifest_saved_on_windows():
    assert read(JOB.replace("\n", "\r\n"), encoding="utf-8-sig") == read(JOB)
    with pytest.raises(UsageError, match="save it as UTF-8"):
        read(JOB, encoding="utf-16")


def test_which_file_is_the_manifest():
    Path("pyproject.toml").write_text("[tool.other]")
    assert manifest.find(Path()) is None
    shared = read(JOB.replace("job", "tool.orchestrate.job"), "pyproject.toml")
    assert manifest.find(Path()) == Path("pyproject.toml")
    assert read(JOB) == shared
    assert manifest.find(Path()) == Path("orchestrate.toml")


@pytest.mark.parametrize(
    ("loose", "exact"),
    [
        ('mode = "Inference"', 'mode = "inference"'),
        ('mode = " STEP "\niterations = "4"', 'mode = "step"\niterations = 4'),
        ('ranks = "2"\ntimeout = "1.5"', "ranks = 2\ntimeout = 1.5"),
        ("ranks = 2.0", "ranks = 2"),
        ('target = "X86-64-V3"', 'target = "x86-64-v3"'),
        (
            'backend = "PopTorch"\npython = "p"\noptions = { partialsType = "Half", eval_cfg.deviceIterations = "2" }',
            'backend = "poptorch"\npython = "p"\noptions = { partialsType = "half", eval_cfg.deviceIterations = 2 }',
        ),
    ],
)
def test_a_value_whose_meaning_is_plain_is_taken(loose, exact):
    assert read(JOB + loose) == read(JOB + exact)


def test_a_factorys_own_values_stay_as_written():
    (job,) = read(JOB + 'params = { size = "2", mode = "Fast" }\nmatrix = { n = ["1", 1.0] }')
    assert repr((job.params, job.matrix)) == "({'size': '2', 'mode': 'Fast'}, {'n': ['1', 1.0]})"


@pytest.mark.parametrize("depth", [150, 3000])
@pytest.mark.parametrize("key", ["params", "mode"])
def test_deep_nesting_is_refused_in_every_spelling(key, depth):
    lists, tables = "[" * depth + "]" * depth, "{a=" * depth + "1" + "}" * depth
    for text in (f"{key}.a = {lists}", f"{key} = {tables}", f"{key}{'.a' * depth} = 1"):
        with pytest.raises(UsageError, match=r"^orchestrate\.toml.* nested more than 100 deep"):
            read(JOB + text)
    deep, circular = functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1), {}
    circular["a"] = circular
    for value in (deep, circular):
        with pytest.raises(UsageError, match="nested more than 100 deep"):
            compile_all([Job("models.py:f", **{key: value})])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB + JOB + 'name = "b"\nrank = 2', "job 2 ('b'): unknown key 'rank'; did you mean 'ranks'?"),
        (JOB.replace("job", "jobs"), "unknown key 'jobs'; did you mean 'job'?"),
        ('cache_dir = "x"\n' + JOB, "unknown key 'cache_dir'"),
        (JOB.replace("[[job]]", "[job]"), "double brackets"),
        ("", "lists no jobs"),
        ("job = [1]", "job 1: Expected `object`"),
        ("[[job]]\nfactory = models", "line 2"),
        ("[[job]]", "job 1: Object missing required field `factory`"),
        ('[[job]]\nfactory = "models.py"', "expected file.py:function"),
        ('[[job]]\nfactory = "a/b:f"', "expected file.py:function"),
        ('[[job]]\nfactory = "gone.py:f"', "there is no file"),
        (JOB + "ranks = 0", "job 1: ranks: Expected `int` >= 1"),
        (JOB + 'ranks = "two"', "job 1: ranks: Expected `int`"),
        (JOB + "ranks = 2.5", "job 1: ranks: Expected `int`"),
        (JOB + "ranks = true", "job 1: ranks: Expected `int`"),
        (JOB + "timeout = nan", "job 1: timeout: "),
        (JOB + 'mode = "train"', "mode is 'train'; expected inference, training or step"),
        (JOB + "matrix = { batch = 8 }", "job 1: matrix[...]: Expected `array`"),
        (JOB + "matrix = { batch = [] }", "'batch' has no values"),
        (JOB + "matrix = { a = [1] }\nparams = { a = 2 }", "'a' is in both"),
        (JOB + 'dynamic = { ids = { first = "batch" } }', "job 1: dynamic[...]: Expected `int`"),
        (JOB + "iterations = 2", 'need mode = "step"'),
        (JOB + 'target = "z80"', "target 'z80' is unknown"),
    ],
)
def test_a_mistake_gets_one_line_that_names_the_place(text, message):
    with pytest.raises(UsageError, match=rf"^orchestrate\.toml.*{re.escape(message)}.*\Z"):
        read(text)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (Job("models.py:f", ranks=0), "ranks"),
        (Job("models.py:f", params={"model": object()}), "plain data"),
        (print, "is no job"),
        (Job("models.py:f", ranks=10_001), "more than 10,000 jobs"),
        (Job("models.py:f", matrix={f"k{n}": list(range(100)) for n in range(100)}), "more than 10,000 jobs"),
    ],
)
def test_jobs_from_python_are_checked_too(job, message):
    with pytest.raises(UsageError, match=message):
        compile_all([job])


@given(
    matrix=st.dictionaries(st.sampled_from("abc"), st.lists(st.integers(), min_size=1, max_size=4, unique=True)),
    ranks=st.integers(1, 4),
)
def test_each_combination_comes_once_with_its_ranks_together(matrix, ranks):
    work = jobs.expand([Job("m:f", name="f", params={"fixed": 0}, matrix=matrix, ranks=ranks)], "task")
    combinations = math.prod(map(len, matrix.values()))
    assert [piece.rank for piece in work] == list(range(ranks)) * combinations
    assert len({piece.label for piece in work}) == len(work)
    assert len({str(piece.job.params) for piece in work[::ranks]}) == combinations
    for piece in work:
        assert piece.job.params.keys() == {"fixed", *matrix}
        assert all(piece.job.params[key] in values for key, values in matrix.items())


def test_the_checkout_lists_the_jobs_of_the_demo():
    checkout, demo = (manifest.read(path) for path in (CHECKOUT / "pyproject.toml", manifest.DEMO))
    assert [replace(job, directory=".") for job in checkout] == [replace(job, directory=".") for job in demo]


def test_the_hub_example_is_a_manifest():
    listed = manifest.read(CHECKOUT / "docs/examples/hub/orchestrate.toml")
    assert [job.name for job in listed] == ["minilm", "resnet50", "distilgpt2"]
