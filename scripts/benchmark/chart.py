"""The README's chart, as SVG."""

from collections.abc import Sequence
from html import escape

from .bench import Row

_PANELS = {"Warm start to ready": "Warm start", "Cold compile": "Cold compile"}
_NAMES = {
    "tiny": "3 layers",
    "minilm": "MiniLM",
    "resnet50": "ResNet-50",
    "distilgpt2": "DistilGPT2",
    "bert": "BERT-base",
}
_COLOURS = {"Orchestrate": "#1f6feb", "AOTInductor": "#8c959f", "torch.compile": "#d4a72c"}
_PEERS = {"`aoti_load_package`": "AOTInductor", "AOTInductor": "AOTInductor"}
_PEERS |= {"warm `torch.compile`": "torch.compile", "`torch.compile`": "torch.compile"}
_LEFT, _BAR, _PANEL, _LINE, _TOP = 95, 260, 350, 15, 62


def chart(rows: Sequence[Row]) -> str:
    models = [*dict.fromkeys(row.model for row in rows if row.work in _PANELS)]
    parts = []
    for index, (side, colour) in enumerate(_COLOURS.items()):
        parts += [_rectangle(_LEFT + 130 * index, 10, 11, colour), _text(_LEFT + 130 * index + 16, 20, side)]
    for column, (work, title) in enumerate(_PANELS.items()):
        shown = [row for row in rows if row.work == work and row.peer in _PEERS]
        longest, left = max(row.theirs for row in shown), _LEFT + column * _PANEL
        parts.append(_text(left, _TOP - 12, f"{title} (shorter is better)", ' font-weight="bold"'))
        for group, model in enumerate(models):
            own = [row for row in shown if row.model == model]
            times = {"Orchestrate": own[0].ours} | {_PEERS[row.peer]: row.theirs for row in own}
            top = _TOP + group * (3 * _LINE + 10)
            if not column:
                parts.append(_text(_LEFT - 10, top + _LINE + 10, _NAMES[model], ' text-anchor="end"'))
            for line, (side, time) in enumerate(times.items()):
                width, label = max(time / longest * _BAR, 1), f"{time:,.{int(own[0].unit == 's')}f} {own[0].unit}"
                parts.append(_rectangle(left, top + line * _LINE, width, _COLOURS[side]))
                parts.append(_text(left + width + 5, top + line * _LINE + 10, label))
    size = f'width="{_LEFT + 2 * _PANEL}" height="{_TOP + len(models) * (3 * _LINE + 10)}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _rectangle(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{_LINE - 3}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{attributes}>{escape(text)}</text>'
