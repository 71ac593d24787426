"""Step charts as SVG, so that a report needs neither a script nor a plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

_HEIGHT = 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 20, 30, 40
# Dashes tell the lines apart where colours do not.
_STYLES = (
    ("#0b62a4", "none"),
    ("#c2570c", "7 3"),
    ("#1a7f4b", "2 3"),
    ("#7a3fa0", "9 3 2 3"),
    ("#555", "4 4"),
)


@dataclass(frozen=True)
class Series:
    name: str
    xs: Sequence[float]
    ys: Sequence[float]


@dataclass(frozen=True)
class Band:
    start: float
    end: float
    label: str


@dataclass(frozen=True)
class _Axis:
    """From zero to a round value, between two pixel positions."""

    ticks: list[float]
    near: float
    far: float

    @staticmethod
    def covering(most: float, near: float, far: float) -> "_Axis":
        rough = (most or 1) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return _Axis([step * index for index in range(math.ceil((most or 1) / step - 1e-9) + 1)], near, far)

    def at(self, value: float) -> float:
        return round(self.near + (self.far - self.near) * value / self.ticks[-1], 1)


def chart(
    series: Sequence[Series], labels: tuple[str, str], bands: Sequence[Band] = (), width: int = 500
) -> str:
    reach = max([*(max(line.xs) for line in series), *(band.end for band in bands)])
    x = _Axis.covering(reach, _LEFT, width - _RIGHT)
    y = _Axis.covering(max(max(line.ys) for line in series), _HEIGHT - _BOTTOM, _TOP)
    parts = [*(_band(band, x, y, row) for row, band in enumerate(bands)), _frame(x, y, labels)]
    for index, (line, (colour, dashes)) in enumerate(zip(series, _STYLES, strict=False)):
        steps = "".join(f"H{x.at(across)}V{y.at(up)}" for across, up in zip(line.xs, line.ys, strict=True))
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        parts.append(f'<path d="M{x.at(line.xs[0])} {y.at(line.ys[0])}{steps}" {stroke}/>')
        if len(series) > 1 or width > 500:
            left = 220 + 160 * index
            parts.append(f'<path d="M{left} 12h26" {stroke}/>{_text(left + 32, 16, line.name[:18], "start")}')
    name = escape(f"{labels[1]} by {labels[0]}")
    opening = f'<svg class="chart" viewBox="0 0 {width} {_HEIGHT}" role="img" aria-label="{name}">'
    return "".join([opening, *parts, "</svg>"])


def _band(band: Band, x: _Axis, y: _Axis, row: int) -> str:
    left, right = x.at(band.start), x.at(band.end)
    box = f'<path d="M{left} {y.far}H{max(right, left + 1)}V{y.near}H{left}z" class="band"/>'
    in_left_half = left < (x.near + x.far) / 2
    return box + _text(
        left + 4 if in_left_half else right - 4,
        y.far + 14 * (1 + row % 8),
        band.label,
        "start" if in_left_half else "end",
    )


def _frame(x: _Axis, y: _Axis, labels: tuple[str, str]) -> str:
    parts = [_text((x.near + x.far) / 2, _HEIGHT - 4, labels[0], "middle"), _text(4, 16, labels[1], "start")]
    parts += [_text(x.at(tick), y.near + 17, f"{tick:,.10g}", "middle") for tick in x.ticks]
    for tick in y.ticks:
        parts.append(f'<path d="M{x.near} {y.at(tick)}H{x.far}" class="grid"/>')
        parts.append(_text(x.near - 6, y.at(tick) + 4, f"{tick:,.10g}", "end"))
    return "".join(parts)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
