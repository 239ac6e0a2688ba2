"""What an entry says of itself, beside its files. The cache stores this as JSON and does not read it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

SHARED_SETTINGS = ("first", "last", "share", "sign", "weight_decay")
"""The first columns of the table of settings that a step's library takes, whatever its optimizer."""


class Details(NamedTuple):
    """A field that an earlier release did not store has its default, so a new field needs one too.

    "Inputs" and "outputs" are those of the graph: the call's tensors, then the model's, and so on.
    """

    # For people: `orchestrate inspect` shows these.
    model: str = ""
    """The name of the model's class."""
    mode: str = ""
    """ "inference", "training" or "step"."""
    route: str = ""
    """How it was built: "lean", "stock" or "poptorch"; or "plain" if it holds only a verdict."""
    check: str = ""
    """What its libraries were compared with, and on which inputs."""
    caution: str = ""
    """What its build gave up in order to agree with eager, and why; or "none"."""
    verdict: str = ""
    """Why the forward runs plainly, in an entry that holds no library and only records that."""
    inputs: Sequence[tuple[str, str, list[int | str]]] = ()
    """The name, dtype and shape of each tensor among the call's arguments."""
    weights: Sequence[tuple[str, str, list[int], str]] = ()
    """The name, dtype, shape and kind of each of the model's weights."""

    # For calling it.
    awaits_check: bool = False
    """True if its builder had no real call to check it on, so that the first real call must."""
    is_wrong: bool = False
    """True if it has failed that check. Nobody calls it, and another build takes its place."""
    libraries: Mapping[str, str] = {}
    """The file of the "forward" and of any "backward". A model that computes nothing has neither."""
    conditions: Sequence[str] = ()
    """What the free sizes must meet."""
    constants: Sequence[tuple[str, list[int], str, str]] = ()
    """The bytes in base 64, shape, dtype and device of each tensor that the forward spells out."""
    output_count: int = 0
    """How many results of the forward library are outputs. The rest are saved for the backward."""
    returns: Sequence[int] = ()
    """For each tensor that the model returns, its index among the outputs followed by the inputs."""
    axis_orders: Sequence[tuple[int, list[int]]] = ()
    """The position of each returned tensor that the check found laid out otherwise than eager's, and eager's order of
    axes in memory, outermost first. It must be copied into that order, or a `view` of it could fail."""
    mutated: Sequence[int] = ()
    """The inputs that are changed in place."""
    views: Sequence[tuple[int, int, list[int | str], list[int | str], int | str]] = ()
    """The outputs that are views of such an input, of which a library gives only copies: the output, the input, and
    the view's shape, strides and offset."""
    exposed: Sequence[int] = ()
    """The inputs for which a copy would not do: they are changed, handed out, or read past their strides."""
    faults: Sequence[str] = ()
    """The message of each check of values. If there are any, the last output is 0 or the number of one that failed."""
    asserts_faults: bool = False
    """True if eager leaves all those checks to assertions on the GPU, so that a call need not wait for that output."""
    recurs: bool = False
    """True if its libraries call the operators in `compat/recurrence.py`."""

    # For a call with gradients.
    gradients: Sequence[tuple[int, str]] = ()
    """For each result of the backward, the input whose gradient it is, and its name in the graph."""
    differentiable: Sequence[int] = ()
    """The outputs that need a gradient."""
    reaches: Sequence[Sequence[int]] = ()
    """For each of those, the inputs that its gradient reaches."""
    inner: Sequence[int] = ()
    """Those from which another output is computed."""
    shared: Sequence[int] = ()
    """Those that share memory with another output."""
    saved_inputs: Sequence[int] = ()
    """The inputs that the backward reads, and which must not change before it."""

    # For a whole step.
    updated: Sequence[int] = ()
    """Which of the model's tensors the optimizer updates."""

    # For PopTorch.
    private: bool = False
    """Whether the file holds weights, and so leaves the machine only when it is asked for by key."""
    parts: Mapping[str, Any] = {}
    """The labelled parts of the key, to explain a miss."""
    ipu: int = 0
    """The generation of IPU."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> Details:
        """A field that only a later release knows is left out, so that its entries can still be listed."""
        return cls(**{name: value for name, value in stored.items() if name in cls._fields})
