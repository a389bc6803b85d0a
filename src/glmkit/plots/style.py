"""Colors, markers, text and axis formats that all plots share."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.typing import ColorType, LineStyleType

from glmkit.array_types import Array
from glmkit.errors import RequestError, escape_text

# From Okabe and Ito's palette, ordered to alternate dark and light for grayscale printing.
BLUE, ORANGE, RED, SKY = "#0072B2", "#E69F00", "#D55E00", "#56B4E9"
_COLORS = (BLUE, ORANGE, "#222222", "#009E73", "#CC79A7", RED, SKY)
DARK_GRAY, LIGHT_GRAY = "#595959", "#999999"
_MARKERS = "os^DvPX"
_LINE_STYLES: tuple[LineStyleType, ...] = (
    "-",
    "--",
    "-.",
    ":",
    (0, (6, 1.5, 1, 1.5, 1, 1.5)),
    (0, (8, 2)),
    (0, (2, 1)),
)
MAX_SERIES = 24
LABEL_WIDTH = 38
REFERENCE_LINE_STYLE: dict[str, Any] = {
    "color": DARK_GRAY,
    "linewidth": 0.8,
    "linestyle": (0, (4, 3)),
    "zorder": 1.5,
}


@dataclass(frozen=True)
class SeriesStyle:
    """The style of one series. Its marker and line style identify it without color."""

    color: ColorType
    marker: str
    line_style: LineStyleType


def build_series_styles(series_count: int) -> list[SeriesStyle]:
    """Return ``series_count`` distinct styles, or raise an error above `MAX_SERIES`."""
    if series_count > MAX_SERIES:
        raise RequestError(
            f"This plot would need {series_count:,} colors; the maximum is {MAX_SERIES}.\n"
            "Select some of the groups with at=, or put them on the axis with x=."
        )
    colors: Sequence[ColorType] = _COLORS
    if series_count > len(_COLORS):
        colors = list(map(tuple, mpl.colormaps["viridis"](np.linspace(0, 0.9, series_count))))
    return [
        SeriesStyle(colors[k], _MARKERS[k % 7], _LINE_STYLES[k % 7]) for k in range(series_count)
    ]


def format_plot_text(text: str, width: int = 40, max_lines: int = 3) -> str:
    """Escape ``text`` for matplotlib, and wrap it to ``max_lines`` of ``width`` characters."""
    wrapped = textwrap.wrap(escape_text(text), width, break_on_hyphens=False)
    if len(wrapped) > max_lines:
        # The end is retained, because long names such as the levels of a factor often differ there.
        tail = escape_text(text)[-(width - 1 if max_lines > 1 else width // 2) :]
        head = "" if max_lines > 1 else wrapped[0][: width // 2 - 1]
        wrapped[max_lines - 1 :] = [f"{head}…{tail}"]
    text = "\n".join(wrapped)
    return text.replace("$", r"\$") if mpl.rcParams["text.parse_math"] else text


def capitalize_first(text: str) -> str:
    """Capitalize the first letter of generated text, which must not start with a user's name."""
    return text[:1].upper() + text[1:]


def label_axes(ax: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Set the axis labels and the title that are not empty."""
    if x:
        ax.set_xlabel(format_plot_text(x, LABEL_WIDTH))
    if y:
        ax.set_ylabel(format_plot_text(y, 32))
    if title:
        ax.set_title(format_plot_text(title, 32), fontsize=10, loc="left")


def measure_width(ax: Axes) -> float:
    """Return the width of ``ax`` in inches."""
    return ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi


def label_categories(ax: Axes, texts: Sequence[str]) -> None:
    """Label the positions 0, 1, ... of the x axis with as many ``texts`` as fit."""
    inches = measure_width(ax)
    positions = range(0, len(texts), math.ceil(len(texts) / max(inches * 5.5, 2)))
    max_characters = int(12 * inches / len(positions))
    options: dict[str, Any] = {}
    if max(len(word) for text in texts for word in [*text.split(), ""]) < max_characters:
        labels = [format_plot_text(texts[k], max_characters) for k in positions]
    else:
        labels = [format_plot_text(texts[k], 22, max_lines=1) for k in positions]
        options = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(positions, labels, **options)
    ax.set_xlim(-0.6, len(texts) - 0.4)


class _RatioLocator(ticker.Locator):
    """Ticks at round ratios, as dense as the axis range allows."""

    def __call__(self) -> list[float]:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        if high < 7 * low:
            linear_ticks = ticker.MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
            return [tick for tick in linear_ticks if tick > 0]
        decades = math.log10(high) - math.log10(low)
        multipliers = (1, 2, 5) if decades < 2.3 else (1, 3) if decades < 3.3 else (1,)
        step = math.ceil(decades / 6)
        powers = range(math.floor(math.log10(low) / step) * step, int(math.log10(high)) + 1, step)
        return [multiplier * 10.0**power for power in powers for multiplier in multipliers]


def set_ratio_ticks(axis: Axis) -> None:
    """Label a logarithmic ``axis`` in fixed notation."""
    axis.set_major_locator(_RatioLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def set_date_ticks(axis: Axis) -> None:
    """Label an ``axis`` of days since 1970, matplotlib's representation, with dates."""
    locator = dates.AutoDateLocator(minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    axis.set_major_locator(locator)
    axis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def set_integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def compute_histogram_edges(values: Array, bins: int = 30) -> Array:
    """Return equal-width bin edges for ``values``, which may be empty or constant."""
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    if high - low <= 1e-9 * abs(high):
        return np.linspace(low - (abs(low) or 1) / 10, high + (abs(low) or 1) / 10, bins | 1)[:-1]
    return np.linspace(low, high, bins + 1)
