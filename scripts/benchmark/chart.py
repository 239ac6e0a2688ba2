"""The README's chart, as SVG: starts on the left, and calls beside them."""

from collections.abc import Sequence
from html import escape

from .bench import Row

_NAMES = {"minilm": "MiniLM", "resnet50": "ResNet-50", "bert": "BERT-base"}
_CALLS = ("MiniLM, 1 x 16", "MiniLM, 1 x 128", "BERT-base, 1 x 128", "ResNet-50, 1")
_COLUMNS = ({"Warm start to ready": "Warm start", "Cold compile": "Cold compile"}, {"A call": "A call"})
_COLOURS = {
    "Orchestrate": "#1f6feb",
    "eager": "#57606a",
    "torch.compile": "#d4a72c",
    "AOTInductor": "#afb8c1",
    "ONNX Runtime": "#8250df",
    "OpenVINO": "#2da44e",
}
_ALIASES = {"`aoti_load_package`": "AOTInductor", "warm `torch.compile`": "torch.compile"}
_LABEL, _BAR, _COLUMN, _LINE, _GAP, _TOP = 125, 210, 410, 15, 10, 40


def chart(rows: Sequence[Row]) -> str:
    parts, bottom = [], 0
    for index, (side, colour) in enumerate(_COLOURS.items()):
        parts += [_rectangle(20 + 130 * index, 10, 11, colour), _text(36 + 130 * index, 20, side)]
    for column, panels in enumerate(_COLUMNS):
        left, top = _LABEL + column * _COLUMN, _TOP
        for work, title in panels.items():
            parts.append(_text(left, top + 12, f"{title} (shorter is better)", ' font-weight="bold"'))
            top += _LINE + _GAP
            for model in (*_NAMES, *_CALLS):
                if own := [row for row in rows if (row.work, row.model) == (work, model)]:
                    bars = _bars(own, left, top)
                    parts += [_text(left - 10, top + 10, _NAMES.get(model, model), ' text-anchor="end"'), *bars]
                    top += len(bars) * _LINE + _GAP
        bottom = max(bottom, top)
    size = f'width="{len(_COLUMNS) * _COLUMN}" height="{bottom}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _bars(rows: Sequence[Row], left: int, top: int) -> list[str]:
    """One for each side, on a scale of their own."""
    times = {"Orchestrate": rows[0].ours} | {_ALIASES.get(row.peer, row.peer.strip("`")): row.theirs for row in rows}
    shown = {side: times[side] for side in _COLOURS if side in times}
    bars = []
    for line, (side, time) in enumerate(shown.items()):
        width, y = max(time / max(shown.values()) * _BAR, 1), top + line * _LINE
        label = f"{time:,.{int(time < 100)}f} {rows[0].unit}"
        bars.append(_rectangle(left, y, width, _COLOURS[side]) + _text(left + width + 5, y + 10, label))
    return bars


def _rectangle(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_LINE - 3}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{attributes}>{escape(text)}</text>'
