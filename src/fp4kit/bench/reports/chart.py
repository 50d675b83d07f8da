"""Draws the curves as an SVG or PNG. matplotlib is an optional extra, so it is imported only to draw."""

import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...runtime import files
from ..model_layers import LLAMA_8B
from ..runner import HUMMING_FP8, OURS
from .curves import Curves, Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Lengths and font sizes are in points, each of which is a pixel of a page that shows the chart 850 wide.
_WIDTH, _HEIGHT, _MARGIN = 850, 440, 24
_PLOT_BOTTOM, _PLOT_HEIGHT = 84, 252
_LABEL_GUTTER, _TICK_GUTTER, _PANEL_GAP = 72, 24, 28
_LINE_HEIGHT, _TICK_SPACING = 16, 34
_PNG_DPI = 2 * 72

_INK, _MUTED, _GRID, _BORDER, _PAPER = "#1f2328", "#59636e", "#e9edf1", "#d1d9e0", "#ffffff"
_NAMES = {OURS: "fp4kit", "humming": "Humming", "floor": "Time floor", "cublas": "cuBLAS", "torch": "torch"}
_BASELINE_TITLES = {"cublas": "cuBLAS bf16", "torch": "torch's matmul", "floor": "the floor"}
# Blue and orange stay apart for colour-blind readers, and the markers differ too.
_LINES: dict[str, dict[str, Any]] = {
    OURS: {"color": "#0a5fd6", "linewidth": 3, "marker": "o", "markersize": 7, "zorder": 5},
    "humming": {"color": "#c85a00", "linewidth": 1.8, "marker": "s", "markersize": 5, "zorder": 4},
    "floor": {"color": "#6e7781", "linewidth": 1.4, "linestyle": (0, (4, 3)), "marker": ".", "markersize": 4},
}
_FP8_NAMES = {OURS: "fp4kit", HUMMING_FP8: "Humming"}
# An FP8 line has its library's marker, but hollow. It is dotted, and ours has a colour of its own.
_FP8_STYLE: dict[str, Any] = {"linestyle": (0, (1, 1)), "markerfacecolor": _PAPER, "markeredgewidth": 1.6}
_FP8_LINES: dict[str, dict[str, Any]] = {
    OURS: _LINES[OURS] | _FP8_STYLE | {"color": "#6f2dbd"},
    HUMMING_FP8: _LINES["humming"] | _FP8_STYLE,
}
_SETTINGS: dict[str, Any] = {"font.size": 13, "text.parse_math": False, "svg.hashsalt": "fp4kit"}


def write(path: Path, curves: Curves) -> None:
    """The same curves give the same bytes, whatever the user's matplotlib settings."""
    import matplotlib.style

    image = io.BytesIO()
    format = path.suffix.lower()[1:]
    with matplotlib.style.context(["default", _SETTINGS]):
        metadata = {"Date": None} if format == "svg" else {}
        draw(curves).savefig(image, format=format, dpi=_PNG_DPI, transparent=True, metadata=metadata)
    files.write_whole(path, image.getvalue())


def draw(curves: Curves) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH / 72, _HEIGHT / 72))
    _draw_card(figure, curves)
    values = [value for _, line in _all_lines(curves) for value in line]
    top = 1.1 * max([1.0, *(value for value in values if not math.isnan(value))])
    pitch = (_WIDTH - 2 * _MARGIN + _PANEL_GAP) / len(curves.panels)
    width = pitch - _PANEL_GAP - _LABEL_GUTTER - _TICK_GUTTER
    for index, panel in enumerate(curves.panels):
        left = _MARGIN + index * pitch + _LABEL_GUTTER
        axes = figure.add_axes(
            (left / _WIDTH, _PLOT_BOTTOM / _HEIGHT, width / _WIDTH, _PLOT_HEIGHT / _HEIGHT)
        )
        _draw_axes(axes, panel, width, top)
        _draw_lines(axes, panel, curves.baseline, top)
        _draw_fp8_lines(axes, panel)
    return figure


def _all_lines(curves: Curves) -> list[tuple[str, list[float]]]:
    exact = [line for panel in curves.panels for line in panel.speedups.items()]
    return exact + [
        (name, line.speedups) for panel in curves.panels for name, line in panel.fp8_lines.items()
    ]


def _draw_card(figure: "Figure", curves: Curves) -> None:
    """The card is opaque, since no colour of text has enough contrast on both a light and a dark page."""
    from matplotlib.patches import FancyBboxPatch
    from matplotlib.transforms import Affine2D

    points = Affine2D().scale(1 / _WIDTH, 1 / _HEIGHT) + figure.transFigure
    card = FancyBboxPatch((0.5, 0.5), _WIDTH - 1, _HEIGHT - 1, "round,pad=0,rounding_size=8", zorder=-1)
    card.set(facecolor=_PAPER, edgecolor=_BORDER, transform=points)
    figure.add_artist(card)

    def text(y: float, words: str, **style: Any) -> None:
        figure.text(_MARGIN, y, words, transform=points, **style)

    baseline = _BASELINE_TITLES.get(curves.baseline, _NAMES[curves.baseline])
    text(_HEIGHT - 38, f"Speed-up over {baseline} on Llama-8B's layers", size=19, weight="bold", color=_INK)
    x_type = "bf16 activations"
    if curves.token_type != "bfloat16":
        x_type = f"{curves.token_type} activations (the baselines get bf16)"
    facts = curves.device.split(" (")[0], x_type, "geometric mean over the layers"
    text(_HEIGHT - 60, "  ·  ".join(facts), size=13.5, color=_MUTED)
    text(16, "  ".join(_notes(curves)), size=11.5, color=_MUTED)


def _notes(curves: Curves) -> list[str]:
    lines = _all_lines(curves)
    names = {curves.baseline, *(name for name, _ in lines)}
    notes = ["Higher is better."]
    if "floor" in names:
        notes.append("Time floor: only reading the weights, or only the bf16 arithmetic.")
    if "humming" in names and curves.humming_version:
        notes.append(f"Humming {curves.humming_version}.")
    if any(math.isnan(value) for _, line in lines for value in line):
        notes.append("Gaps: failed or not run.")
    return notes


def _draw_axes(axes: "Axes", panel: Panel, width: float, top: float) -> None:
    from matplotlib.ticker import MaxNLocator

    title = f"{panel.format.upper()} weights"
    if panel.layers < len(LLAMA_8B):
        title += f", {panel.layers} of {len(LLAMA_8B)} layers"
    axes.set_title(title, loc="left", size=14.5, weight="bold", color=_INK, pad=8)

    tokens = sorted({*panel.tokens, *(m for line in panel.fp8_lines.values() for m in line.tokens)})
    first, last = math.log2(tokens[0]), math.log2(tokens[-1])
    padding = 0.04 * (last - first) or 1
    axes.set_xscale("log", base=2)
    axes.set_xlim(2 ** (first - padding), 2 ** (last + padding))
    ticks = _spaced(tokens, _TICK_SPACING * (last - first + 2 * padding) / width)
    axes.set_xticks(ticks, [str(m) for m in ticks])
    axes.set_xlabel("Tokens, M", color=_MUTED, labelpad=5)

    axes.set_ylim(0, top)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}" if value else "0")
    axes.yaxis.tick_right()  # The lines' names go on the left, where the lines are furthest apart.
    axes.minorticks_off()
    axes.tick_params(length=0, pad=6, labelcolor=_MUTED)
    axes.grid(color=_GRID, linewidth=1)
    axes.set_axisbelow(True)
    axes.spines[["left", "right", "top"]].set_visible(False)
    axes.spines["bottom"].set_color(_BORDER)


def _draw_lines(axes: "Axes", panel: Panel, baseline: str, top: float) -> None:
    axes.axhline(1, color=_INK, linewidth=1.2)
    starts, colors = {baseline: 1.0}, {baseline: _INK}
    for name, values in panel.speedups.items():
        (line,) = axes.plot(panel.tokens, values, **_LINES.get(name, {}))
        starts[name] = next(value for value in values if not math.isnan(value))
        colors[name] = str(line.get_color())
    if not panel.speedups:
        axes.text(0.5, 0.6, "No results", transform=axes.transAxes, ha="center", color=_MUTED)

    line_height = _LINE_HEIGHT * top / _PLOT_HEIGHT
    for name, y in _spread(starts, line_height).items():
        axes.annotate(
            _NAMES[name],
            (0, y),
            (-4, 0),
            xycoords=axes.get_yaxis_transform(),
            textcoords="offset points",
            annotation_clip=False,
            ha="right",
            va="center",
            size=13.5,
            color=colors[name],
            weight="bold" if name == OURS else "normal",
        )
    if OURS in panel.speedups:
        # Where the FP8 line runs just above this one, the values go below the baseline.
        fp8_from = panel.fp8_lines[OURS].tokens[0] if OURS in panel.fp8_lines else math.inf
        for m, value in zip(panel.tokens, panel.speedups[OURS], strict=True):
            # The first offset clears a line that falls to the right.
            height, offset = (value, (10, 7)) if m < fp8_from else (min(value, 1), (0, -25))
            _draw_value(axes, m, value, height, offset, _LINES[OURS]["color"])


def _draw_fp8_lines(axes: "Axes", panel: Panel) -> None:
    """These lines start among the others, so a legend names them. It gives each one's error too."""
    if not panel.fp8_lines:
        return
    for name, line in panel.fp8_lines.items():
        label = f"{_FP8_NAMES[name]} in FP8, {line.error:.1%} error"
        axes.plot(line.tokens, line.speedups, label=label, **_FP8_LINES[name])
    colors = [_FP8_LINES[name]["color"] for name in panel.fp8_lines]
    spacing: dict[str, Any] = {"borderaxespad": 0, "handletextpad": 0.4, "handlelength": 1.6}
    axes.legend(loc="lower left", fontsize=11, labelcolor=colors, frameon=False, **spacing)
    if ours := panel.fp8_lines.get(OURS):
        for m, value in zip(ours.tokens, ours.speedups, strict=True):
            offset = (8, 8) if m == ours.tokens[0] else (-2, 8)  # The first clears the lines that fall to it.
            _draw_value(axes, m, value, value, offset, _FP8_LINES[OURS]["color"])


def _draw_value(
    axes: "Axes", m: int, value: float, height: float, offset: tuple[int, int], color: str
) -> None:
    """Writes one of our speed-ups at an offset from the point (m, height), if the axis has a tick at m."""
    if m in axes.get_xticks() and not math.isnan(value):
        axes.annotate(
            f"{value:.2f}",
            (m, height),
            offset,
            textcoords="offset points",
            ha="center",
            va="bottom",
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            size=12.5,
            weight="bold",
            color=color,
            zorder=6,
        )


def _spaced(tokens: list[int], octaves: float) -> list[int]:
    kept = tokens[:1]
    for m in tokens[1:]:
        if math.log2(m / kept[-1]) >= octaves:
            kept.append(m)
    return kept


def _spread(heights: dict[str, float], distance: float) -> dict[str, float]:
    """Moves labels up until none covers another, and keeps their order."""
    spread = {}
    lowest = -math.inf
    for name in sorted(heights, key=heights.__getitem__):
        spread[name] = max(heights[name], lowest)
        lowest = spread[name] + distance
    return spread
