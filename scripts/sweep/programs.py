"""Small random programs that mix views, writes in place, reductions, padding and odd sizes, and how to shrink one."""

import random
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .library import Case, eager_accepts
from .values import awkward

_SIZES = (1, 2, 3, 5, 7, 8, 9, 16, 17, 19, 34)
_MOST_ELEMENTS = 20_000
_NEAR_A_VECTOR = (8, 9, 10, 16, 17, 32, 50)
# A and B are tensors, D and E axes of A, N and M small numbers, and K one about as large as a vector.
_VIEWS = """
    A.transpose(D, E) | A.movedim(D, E) | A[N:] | A[..., :-N] | A[..., ::N] | A.select(D, -1) | A.unsqueeze(D)
    A.flatten() | A.flatten(-2) | A.diagonal() | A.narrow(D, 1, N) | A.chunk(2, D)[-1] | A.unfold(D, N, M)
    A.unsqueeze(0).expand(N, *A.shape) | A.reshape(A.shape[-1], -1) | A.contiguous() | A.clone()
    A.mT.flatten() | A.flatten().flip(0) | A.reshape(-1, A.shape[0])
    A.flatten(-2)[..., :K] | A.flatten()[K:] | A.mT.flatten(-2)[..., N:K] | A.view(torch.int32).view(A.dtype)
"""
_ARITHMETIC = """
    A + B | A * B | A - B * N | A * 1 | A + 0 | A.relu() | F.gelu(A) | A.tanh() | torch.maximum(A, B) | A > B
    torch.where(A > 0, A, B) | A.clamp(-1, N) | A.long() | A.float() | A.bfloat16().float() | A.bool() | A // N
    A + torch.arange(A.shape[-1]) | A * (torch.arange(A.shape[-1]) % N == 0) | A + A.flip(D) | A - A.mean(D, True)
"""
_MOVES = """
    A.flip(D) | A.roll(N, D) | torch.cat([A, B], D) | torch.cat([A, A * 2, A], D) | torch.stack([A, B], D)
    F.pad(A, (N, M), value=0.25) | F.pad(A, (0, 0, N, 9 * M)) | F.pad(A, (-1, N)) | F.pad(A, (N, M), mode='reflect')
    A.repeat_interleave(N, D) | A.index_select(D, torch.arange(A.shape[D]) // N) | A[torch.arange(A.shape[0]) - N]
    torch.slice_scatter(A, B[N:], 0, N) | torch.select_scatter(A, B.select(D, -1), D, 0)
    A.gather(D, A.argsort(dim=D, stable=True)) | A.tril(N - 2) | torch.diagonal_scatter(A, B.diagonal())
    A.repeat_interleave(K, -1)[..., N - 1 : -M] | F.pad(A.flatten(-2), (K, -N)) | A.repeat(*[N] * A.dim())[..., M:]
    A[..., torch.arange(N * K + M) // K] | A[..., (torch.arange(K) - N) % A.shape[-1]] | A.flatten().roll(K)
"""
_REDUCTIONS = """
    A.sum(D) | A.sum(D, True) | A.sum() | A.amax(D) | A.amin(D, True) | A.mean((D, E)) | A.softmax(D) | A.log_softmax(D)
    A.cumsum(D) | (A > 0).any(D) | (A > -2).all(D) | F.layer_norm(A, A.shape[-1:]) | A @ A.mT | A.mT @ B
    F.max_pool2d(A, N, M, ceil_mode=True) | F.normalize(A, dim=D) | (A * A.sum(D, True)).sum(E)
    F.group_norm(A, 1) | A.argmax(D) | A.mT.sum(D, True) * B
    F.conv2d(A.unsqueeze(0), A.new_ones(K, A.shape[0], N, 1)) | A.flatten(-2).softmax(-1)
"""
_WRITES = """
    A.add_(B) | A.mul_(N) | A.copy_(B) | A.zero_() | A.relu_() | A.masked_fill_(B > 0, N) | A.add_(A.flip(D))
    A[N:].copy_(A[:-N].clone()) | A[..., :-N].copy_(A[..., N:] * 2) | A.select(D, 0).fill_(N) | A.copy_(A.roll(N, D))
    A.index_put_((torch.arange(A.shape[0])[N:],), A[:-N] * 2) | A.index_fill_(D, torch.tensor([0]), N)
    A.diagonal().add_(N) | A.copy_(A.flip(D)) | A.clamp_(-1, N)
    A[:N].copy_(B[:N]) | A.copy_(A.mT.clone()) | A.index_add_(0, torch.arange(A.shape[0]) // N, B)
"""
_TEMPLATES = [re.split(r" \| |\n +", text.strip()) for text in (_VIEWS, _ARITHMETIC, _MOVES, _REDUCTIONS, _WRITES)]


class Program(NamedTuple):
    seed: int
    shapes: list[list[int]]
    """Those of its arguments, `x0`, `x1` and so on."""
    lines: list[str]
    returned: list[str]
    has_gradients: bool
    is_free: bool

    def __str__(self) -> str:
        arguments = ", ".join(f"x{index}" for index in range(len(self.shapes)))
        body = [*self.lines, f"return [{', '.join(self.returned)}]"]
        return f"def program({arguments}):  # {self.shapes}\n" + "".join(f"    {line}\n" for line in body)

    def as_case(self) -> Case:
        namespace: dict[str, Any] = {"torch": torch, "F": F}
        exec(str(self), namespace)
        arguments = [tensor.requires_grad_(self.has_gradients) for tensor in _arguments(self.seed, self.shapes)]
        calls = awkward(arguments, range(len(arguments)), ["NaN"])
        return Case(f"program {self.seed}", namespace["program"], calls, self.is_free and len(arguments[0]) > 1)


def generate(seed: int, has_gradients: bool = False, is_free: bool = False) -> Program:
    """Each line is tried in eager as it is drawn, and kept if it works and is well defined."""
    choose = random.Random(seed)
    shape = choose.choices(_SIZES, k=choose.randint(2, 3))
    shapes = [shape, shape, choose.choice([shape[::-1], shape[-1:], [shape[0], *[1] * (len(shape) - 1)]])]
    program = Program(seed, shapes, [], [], has_gradients, is_free)
    values = {f"x{index}": tensor for index, tensor in enumerate(_arguments(seed, shapes))}
    length = choose.randint(4, 10)
    while len(program.lines) < length:
        template = choose.choice(choose.choice(_TEMPLATES))
        first, second = choose.choice([*values, *[*values][-2:] * 2]), choose.choice([*values])
        if (is_write := template in _TEMPLATES[-1]) and _may_overlap(values[first]):
            continue
        if is_write and values[first].untyped_storage() is values[second].untyped_storage():
            second += ".clone()"
        rank = max(values[first].dim(), 1)
        fields = {"A": first, "B": second} | {letter: str(choose.randrange(rank)) for letter in "DE"}
        fields |= {letter: str(choose.randint(1, 3)) for letter in "NM"} | {"K": str(choose.choice(_NEAR_A_VECTOR))}
        expression = re.sub(r"\b[ABDENMK]\b", lambda match, fields=fields: fields[match[0]], template)  # type: ignore[misc]
        name = f"t{len(program.lines)}"
        longer = program._replace(lines=[*program.lines, f"{name} = {expression}"], returned=[name])
        if eager_accepts(longer.as_case()):
            result = eval(expression, {"torch": torch, "F": F}, values)
            if 0 < result.numel() <= _MOST_ELEMENTS:
                program, values[name] = longer, result
    extra = [name for name in [*values][len(shapes) : -1] if sum(name in line for line in program.lines) == 1]
    longer = program._replace(returned=[*extra, *program.returned])
    return longer if eager_accepts(longer.as_case()) else program


def shrink(program: Program, fails: Callable[[list[Program]], list[bool]]) -> Program:
    """Drop results and lines for as long as it still fails. `fails` judges all the candidates of a round at once."""
    while True:
        candidates = [program._replace(returned=[name]) for name in program.returned if len(program.returned) > 1]
        for index, line in enumerate(program.lines):
            name, source = line.split(" = ")[0], re.findall(r"\b[xt]\d+", line)[1]
            lines = [re.sub(rf"\b{name}\b", source, other) for other in program.lines if other != line]
            returned = [source if other == name else other for other in program.returned]
            candidates.insert(index, program._replace(lines=lines, returned=returned))
        candidates = [candidate for candidate in candidates if eager_accepts(candidate.as_case())]
        failing = [each for each, bad in zip(candidates, candidates and fails(candidates), strict=True) if bad]
        if not failing:
            return program
        program = failing[0]


def _arguments(seed: int, shapes: list[list[int]]) -> list[Tensor]:
    """Multiples of a quarter, whose sums and products are exact, so that rounding seldom tips a comparison."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-12, 13, shape, generator=generator) / 4 for shape in shapes]


def _may_overlap(tensor: Tensor) -> bool:
    """Eager's own result is undefined for a write to elements that share memory."""
    addresses = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return len(addresses.unique()) < tensor.numel()
