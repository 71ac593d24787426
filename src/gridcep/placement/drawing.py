"""Lines, dots and text, rendered as SVG with no dependency, or as PNG with matplotlib."""

import io
from dataclasses import dataclass, field

from gridcep.model.errors import missing_extra
from gridcep.model.text import xml_text

Point = tuple[float, float]

INK = "#1f2933"
# Of the font's size; generous, since the reader's font is not known.
_LETTER_WIDTH = 0.62
_MARGIN = 20
_MOST_PIXELS = 16_000


@dataclass(frozen=True)
class Line:
    points: tuple[Point, ...]
    colour: str
    width: float = 1.0
    dashed: bool = False
    # Shown on hovering, where the format allows.
    hint: str = ""


@dataclass(frozen=True)
class Dot:
    at: Point
    radius: float
    colour: str
    hint: str = ""


@dataclass(frozen=True)
class Text:
    """Starts at `at`, and is centred on its height."""

    at: Point
    text: str
    colour: str = INK
    size: float = 12
    bold: bool = False

    @property
    def end(self) -> float:
        return self.at[0] + len(self.text) * self.size * _LETTER_WIDTH * (1.1 if self.bold else 1)


@dataclass
class Drawing:
    """In pixels, with y downwards."""

    title: str
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)

    @property
    def size(self) -> Point:
        points = [dot.at for dot in self.dots] + [(text.end, text.at[1]) for text in self.texts]
        return max(x for x, _ in points) + _MARGIN, max(y for _, y in points) + _MARGIN

    def svg(self) -> str:
        """One element, fit for a file of its own or for a page."""
        width, height = self.size
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width:.0f}" height="{height:.0f}" '
            f'viewBox="0 0 {width:.0f} {height:.0f}" font-family="system-ui, sans-serif">',
            f"<title>{xml_text(self.title)}</title>",
            '<rect width="100%" height="100%" fill="white"/>',
        ]
        for line in self.lines:
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in line.points)
            dashes = ' stroke-dasharray="4 3"' if line.dashed else ""
            parts.append(
                f'<polyline points="{points}" fill="none" stroke="{line.colour}" '
                f'stroke-width="{line.width:.1f}"{dashes}><title>{xml_text(line.hint)}</title></polyline>'
            )
        parts += [
            f'<circle cx="{dot.at[0]:.1f}" cy="{dot.at[1]:.1f}" r="{dot.radius}" fill="{dot.colour}">'
            f"<title>{xml_text(dot.hint)}</title></circle>"
            for dot in self.dots
        ]
        parts += [
            f'<text x="{text.at[0]:.1f}" y="{text.at[1] + 0.35 * text.size:.1f}" font-size="{text.size}" '
            f'font-weight="{600 if text.bold else 400}" fill="{text.colour}">{xml_text(text.text)}</text>'
            for text in self.texts
        ]
        return "\n".join([*parts, "</svg>\n"])

    def png(self) -> bytes:
        try:
            from matplotlib.figure import Figure
        except ImportError:
            raise missing_extra("plot", "A PNG picture") from None

        width, height = self.size
        # At 72 dots an inch, a point is a pixel.
        figure = Figure(figsize=(width / 72, height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
        axes.set_axis_off()
        for line in self.lines:
            xs, ys = zip(*line.points, strict=True)
            axes.plot(xs, ys, color=line.colour, linewidth=line.width, linestyle="--" if line.dashed else "-")
        xs, ys = zip(*(dot.at for dot in self.dots), strict=True)
        areas, colours = [4 * dot.radius**2 for dot in self.dots], [dot.colour for dot in self.dots]
        axes.scatter(xs, ys, areas, colours, linewidths=0, zorder=3)
        for text in self.texts:
            weight = "bold" if text.bold else "normal"
            axes.text(
                *text.at,
                text.text,
                color=text.colour,
                size=text.size,
                weight=weight,
                va="center",
                parse_math=False,
            )
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=72 * min(1.5, _MOST_PIXELS / max(width, height)))
        return image.getvalue()
