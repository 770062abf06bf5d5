"""The ratios as bars on a logarithmic scale, in colours that read on light and dark pages alike."""

import math
from html import escape
from typing import NamedTuple

INK, GOOD, SHORT = "#767f89", "#2f8fd8", "#e08a2e"
WIDTH, LEFT, RIGHT, TOP, ROW = 820, 250, 700, 66, 22
TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200)


class Bar(NamedTuple):
    label: str
    ratio: float
    text: str
    goal: float | None
    short: bool


def draw(bars: list[Bar]) -> str:
    values = [1, 2, *(bar.ratio for bar in bars), *(bar.goal for bar in bars if bar.goal)]
    low, high = min(values), max(values) * 1.05
    bottom = TOP + ROW * len(bars)

    def x(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low), 1)

    title = "The fastest peer's client CPU divided by Trimtab's (longer is better)"
    shapes = [_text(12, 20, title, 'font-size="15" font-weight="600"')]
    shapes += [_box(12, 33, 12, 12, GOOD), _text(30, 44, "goal met, or none set")]
    shapes += [_box(190, 33, 12, 12, SHORT), _text(208, 44, "goal missed, or slower")]
    shapes += [_box(376, 30, 2, 18, INK), _text(386, 44, "goal")]
    for tick in TICKS:
        if low <= tick <= high:
            shapes.append(_box(x(tick), TOP, 1, bottom - TOP, INK, opacity=0.8 if tick == 1 else 0.25))
            shapes.append(_text(x(tick), bottom + 17, f"{tick}x", 'text-anchor="middle"'))
    for index, bar in enumerate(bars):
        y = TOP + ROW * index
        start, end = sorted((x(1), x(bar.ratio)))
        shapes.append(_text(LEFT - 10, y + 15, bar.label, 'text-anchor="end"'))
        shapes.append(_box(start, y + 5, round(end - start, 1), 12, SHORT if bar.short else GOOD))
        if bar.goal:
            shapes.append(_box(x(bar.goal) - 1, y + 2, 2, 18, INK))
        shapes.append(_text(RIGHT + 56, y + 15, bar.text, 'text-anchor="end" font-weight="600"'))
    size = f'width="{WIDTH}" height="{bottom + 28}" viewBox="0 0 {WIDTH} {bottom + 28}"'
    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str, opacity: float = 1) -> str:
    return (
        f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" fill="{fill}" opacity="{opacity}"/>'
    )
