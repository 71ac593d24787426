"""Draws an explained plan as SVG: a column for each stratum, and a card for each stream."""

import textwrap
from dataclasses import dataclass, field
from itertools import pairwise

from gridcep.model.text import xml_text
from gridcep.plan.explain import Json, notable, requirements

_CARD_WIDTH, _CARD_GAP, _HEAD, _LINE, _PAD = 290, 22, 34, 17, 12
_COLUMN_GAP, _MARGIN, _TOP = 84, 28, 62
# Text is set in a monospaced font, so this many characters fit a card.
_CHARACTERS = 36
_MOST_COLUMNS = 8
_STYLE = """
text { font: 12px ui-monospace, Menlo, Consolas, monospace; fill: #1f2937; white-space: pre }
.name, .stratum, .tag { font-family: system-ui, "Segoe UI", Helvetica, Arial, sans-serif }
.name { font-size: 14px; font-weight: 600; fill: #fff }
.tag { font-size: 11px; fill: #fff; text-anchor: end }
.stratum { font-size: 13px; font-weight: 600; fill: #475569; text-anchor: middle }
.band { fill: #f1f5f9 }
.card { fill: #fff; stroke: #cbd5e1 }
.input { fill: #0f766e } .table { fill: #57534e } .query { fill: #1d4ed8 }
.note { fill: #64748b } .unbounded { fill: #b91c1c; font-weight: 600 } .requirement { fill: #92400e }
.edge { fill: none; stroke: #64748b; stroke-width: 1.5; marker-end: url(#arrow) }
.lookup { stroke-dasharray: 5 4 }
"""


@dataclass(eq=False)
class _Box:
    """A stream's card or, without a stream, an input channel that takes its edges across a column."""

    column: int
    stream: Json | None = None
    lines: list[tuple[str, str]] = field(default_factory=list)
    feeders: list["_Box"] = field(default_factory=list)
    top: float = 0

    @property
    def left(self) -> int:
        return _MARGIN + self.column * (_CARD_WIDTH + _COLUMN_GAP)

    @property
    def height(self) -> int:
        return _HEAD + len(self.lines) * _LINE + _PAD + 4 if self.stream else 0

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


def draw(explanation: Json) -> str:
    operators = {operator["id"]: operator for operator in explanation["operators"]}
    cards = {s["name"]: _Box(s["stratum"], s, _lines(s, operators)) for s in explanation["streams"]}
    routes = _route(cards)
    boxes = dict.fromkeys([*cards.values(), *(box for route in routes for box in route)])
    count = max((box.column for box in boxes), default=0) + 1
    _arrange([[box for box in boxes if box.column == column] for column in range(count)])

    width = 2 * _MARGIN + count * (_CARD_WIDTH + _COLUMN_GAP) - _COLUMN_GAP
    height = round(max((box.top + box.height for box in boxes), default=_TOP)) + _MARGIN + _PAD
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img" aria-label="The plan by strata" xml:space="preserve">',
        f"<style>{_STYLE}</style>",
        '<marker id="arrow" viewBox="0 0 10 10" refX="10" refY="5" markerWidth="6" markerHeight="6" '
        'orient="auto"><path d="M0 0L10 5L0 10z" fill="#64748b"/></marker>',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *(_band(column, height) for column in range(count)),
        *map(_edge, routes),
        *map(_card, cards.values()),
        "</svg>\n",
    ]
    return "\n".join(parts)


def _lines(stream: Json, operators: dict[str, Json]) -> list[tuple[str, str]]:
    """The card's text, as (style, line)."""
    if stream["kind"] != "query":
        columns = [f"{name} {type_name}" for name, type_name in stream["columns"].items()]
        if len(columns) > _MOST_COLUMNS:
            columns[_MOST_COLUMNS - 1 :] = [f"and {len(columns) - _MOST_COLUMNS + 1} more columns"]
        return [line for column in columns for line in _wrap("note", column)]
    lines = []
    for operator in notable(stream, operators):
        shared = " (shared)" if len(operator["streams"]) > 1 else ""
        lines += _wrap("", operator["description"] + shared, "\N{BULLET} ")
        if operator["state"] is None:
            lines += _wrap("unbounded", "unbounded state", "  ")
        elif operator["state"] != "no state":
            lines += _wrap("note", f"keeps {operator['state']}", "  ")
    return lines + [line for phrase in requirements(stream) for line in _wrap("requirement", phrase)]


def _wrap(style: str, text: str, lead: str = "") -> list[tuple[str, str]]:
    lines = textwrap.wrap(
        text, _CHARACTERS, initial_indent=lead, subsequent_indent="  ", max_lines=3, placeholder=" ..."
    )
    return [(style, line) for line in lines]


def _route(cards: dict[str, _Box]) -> list[list[_Box]]:
    """For each edge, the boxes that it passes. Edges from one stream share their input channels."""
    in_channels: dict[tuple[str, int], _Box] = {}
    routes = []
    for card in cards.values():
        for name in card.stream["reads"] if card.stream else ():
            crossed = range(cards[name].column + 1, card.column)
            route = [cards[name], *(in_channels.setdefault((name, at), _Box(at)) for at in crossed), card]
            for before, after in pairwise(route):
                if before not in after.feeders:
                    after.feeders.append(before)
            routes.append(route)
    return routes


def _arrange(columns: list[list[_Box]]) -> None:
    """Puts each box as level with those that feed it as the boxes above it allow."""

    def level(box: _Box) -> float:
        return sum(feeder.middle for feeder in box.feeders) / len(box.feeders) if box.feeders else 0

    def first_reader(box: _Box) -> int:
        readers = (at for at, card in enumerate(cards) if box in card.feeders)
        return next(readers, len(cards))

    cards = [box for column in columns[1:2] for box in column]
    columns[0].sort(key=first_reader)
    for column in columns:
        free = float(_TOP)
        for box in sorted(column, key=level):
            box.top = round(max(free, level(box) - box.height / 2))
            free = box.top + box.height + _CARD_GAP


def _band(column: int, height: int) -> str:
    left = _Box(column).left
    title = f"Stratum {column}" + (": inputs" if column == 0 else "")
    return (
        f'<rect class="band" x="{left - 14}" y="14" rx="12" '
        f'width="{_CARD_WIDTH + 28}" height="{height - 28}"/>'
        f'<text class="stratum" x="{left + _CARD_WIDTH / 2}" y="42">{title}</text>'
    )


def _edge(route: list[_Box]) -> str:
    path = f"M{route[0].left + _CARD_WIDTH} {route[0].middle}"
    for before, after in pairwise(route):
        # Edges arrive side by side, in the order of where they come from.
        feeders = sorted(after.feeders, key=lambda feeder: feeder.middle)
        spread = min(14, after.height / len(feeders))
        arrival = after.middle + spread * (feeders.index(before) - (len(feeders) - 1) / 2)
        bend = after.left - _COLUMN_GAP / 2
        path += f"C{bend} {before.middle} {bend - 8} {arrival:g} {after.left - 8} {arrival:g}"
        path += f"H{after.left + (0 if after.stream else _CARD_WIDTH)}"
    from_table = route[0].stream and route[0].stream["kind"] == "table"
    return f'<path class="edge{" lookup" if from_table else ""}" d="{path}"/>'


def _card(box: _Box) -> str:
    assert box.stream
    name, kind = box.stream["name"], box.stream["kind"]
    tag = "table" if kind == "table" else f"priority {box.stream['priority']}"
    shown = name if len(name) <= 24 else f"{name[:22]}..."
    text = "".join(
        f'<text class="{style}" x="{_PAD}" y="{_HEAD + 3 + _LINE * at}">{xml_text(line)}</text>'
        for at, (style, line) in enumerate(box.lines, 1)
    )
    return (
        f'<g transform="translate({box.left} {box.top})"><title>{xml_text(name)}</title>'
        f'<rect class="card" width="{_CARD_WIDTH}" height="{box.height}" rx="8"/>'
        f'<path class="{kind}" d="M0 {_HEAD}V8Q0 0 8 0H{_CARD_WIDTH - 8}q8 0 8 8V{_HEAD}z"/>'
        f'<text class="name" x="{_PAD}" y="22">{xml_text(shown)}</text>'
        f'<text class="tag" x="{_CARD_WIDTH - _PAD}" y="22">{tag}</text>{text}</g>'
    )
