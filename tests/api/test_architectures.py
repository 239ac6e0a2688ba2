"""Real architectures equal eager, and hit by replay in a new process."""

from support.processes import run

SCRIPT = """
    import torch, orchestrator
    from support import models
    from support.architectures import ARCHITECTURES
    from orchestrator.arguments import tree

    def tensors(value):
        leaves = tree.Leaves()
        return leaves.outline(value), leaves.tensors

    torch.set_grad_enabled(False)
    for name, make in ARCHITECTURES.items():
        model, keywords = make()
        fast = orchestrator.compile(model.eval())
        try:
            (outline, found), (expected_outline, expected) = tensors(fast(**keywords)), tensors(model(**keywords))
            models.assert_same(found, expected, 1e-4)
            assert outline == expected_outline
            print(name, *models.statuses(fast))
        except Exception as error:
            print(name, repr(error))
"""


def test_thirteen_architectures(orchestrate):
    compiled = run(SCRIPT).splitlines()
    assert ([line for line in compiled if not line.endswith(" compiled")], len(compiled)) == ([], 13)
    traces = len(orchestrate.events("trace"))
    assert run(SCRIPT, PATH="").splitlines() == [line.replace("compiled", "loaded") for line in compiled]
    assert [event.job for event in orchestrate.events("trace")[traces:]] == []
