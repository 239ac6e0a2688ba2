"""Only `compat/` uses a private name of torch or patches it, so that a new release is ported in one folder."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPAT = ROOT / "orchestrator/compat"
# This script runs alone under the Poplar SDK's interpreter and its one release of torch, and cannot import `compat`.
STANDALONE = ROOT / "workers/ipu/script.py"
# The underscore of these does not make them private, or else they are not torch's.
NOT_TORCHS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit", "_getframe", "_slotnames"}
NOT_TORCHS |= {"_Environ", "_bit_generator"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The names of the functions, classes and attributes that this source makes."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(attr=name, ctx=ast.Store(), value=ast.Name(id="self")):
                yield name


def offences(tree, ours):
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(attr=name, value=owner) if is_private(name):
                # An operator such as `aten._unsafe_view` is a name in a graph, where it is no more private than others.
                is_operator = ast.unparse(owner).split(".")[-1] in ("aten", "prims")
                paths = [ast.unparse(node)]
                if is_operator:
                    continue
                if name not in ours:
                    yield node.lineno, paths[0]
                    continue
            case _:
                continue
        for path in paths:
            parts = path.split(".")
            if "patches" in parts or (parts[0] == "torch" and any(map(is_private, parts))):
                yield node.lineno, path


@pytest.mark.parametrize(
    ("source", "offends"),
    [
        ("import torch._inductor.config", True),
        ("from torch.utils._pytree import tree_leaves", True),
        ("from torch.fx.experimental import _config", True),
        ("from ..compat.patches import patched", True),
        ("from ..compat import patches", True),
        ("torch._C.DisableTorchFunction()", True),
        ("torch._ours()", True),
        ("operator._schema", True),
        ("engine._ours", False),
        ("torch.ops.aten._unsafe_view.default", False),
        ("torch.__version__", False),
    ],
)
def test_what_counts_as_private(source, offends):
    assert any(offences(ast.parse(source), {"_ours"})) == offends


def test_no_other_folder_has_a_private_name_of_torch_or_a_patch():
    paths = [path for package in ("orchestrator", "workers") for path in (ROOT / package).rglob("*.py")]
    trees = {path: ast.parse(path.read_text()) for path in paths if COMPAT not in path.parents and path != STANDALONE}
    ours = NOT_TORCHS.union(*map(defined_in, trees.values()))
    found = [
        f"{path.relative_to(ROOT)}:{line}: {name}"
        for path, tree in trees.items()
        for line, name in offences(tree, ours)
    ]
    assert not found, "\n".join(found)
