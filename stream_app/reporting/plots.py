"""The report's x-y plots, drawn with matplotlib. Each is returned as an SVG data URL, in which no text can execute."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from functools import wraps

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from stream_app.batch import Floats
from stream_app.config.definition import Definition
from stream_app.ranking.gate_result import PositionBiasSummary
from stream_app.reporting.classifier_analysis import ClassifierAnalysis
from stream_app.reporting.comparison_results import TradeOffPoint
from stream_app.reporting.formatting import FormattedDelta

_WIDTH_INCHES = 5.0  # narrow enough for the labels to be legible on a phone
_MAX_LABEL_LENGTH = 28
_TEXT, _GRID, _ACCENT, _ACCENT_LIGHT = "#3b4453", "#e1e6ee", "#2563c9", "#c6d7f2"
_STYLE = {
    "font.size": 10,
    "font.family": "sans-serif",
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "juggler",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "grid.color": _GRID,
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], _TEXT),
}


def _render_as_data_url[**P](plot: Callable[P, Axes]) -> Callable[P, str]:
    @wraps(plot)
    def render_plot(*args: P.args, **kwargs: P.kwargs) -> str:
        svg = io.BytesIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser lays the text out, in its own fonts
            figure = plot(*args, **kwargs).figure
            assert isinstance(figure, Figure)
            figure.savefig(svg, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

    return render_plot


@_render_as_data_url
def plot_trade_off(definition: Definition, points: Sequence[TradeOffPoint]) -> Axes:
    """Plot the change in NDCG against that in the other metric, with intervals. Points are numbered from 1."""
    axes = _create_axes(3.7)
    pairs = [
        [FormattedDelta.from_definition(definition, delta) for delta in (point.metric, point.ndcg)] for point in points
    ]
    amounts = [[formatted.get_amounts() for formatted in pair] for pair in pairs]
    (x, x_low, x_high), (y, y_low, y_high) = np.transpose(amounts, (1, 2, 0))
    axes.axhline(0, color=_GRID)
    axes.axvline(0, color=_GRID)
    axes.hlines(y, x_low, x_high, color=_ACCENT_LIGHT)
    axes.vlines(x, y_low, y_high, color=_ACCENT_LIGHT)
    axes.plot(np.sort(x), y[np.argsort(x)], "o-", color=_ACCENT)
    axes.plot(0, 0, "s", color=_TEXT)
    axes.margins(0.12)
    coordinates, labels = np.array([[*x, 0], [*y, 0]]).T, [*map(str, range(1, len(points) + 1)), "default"]
    for indices in _cluster_points(axes, coordinates, (0.2, 0.08)):
        label = ", ".join(labels[index] for index in indices)
        anchor = coordinates[indices, 0].mean(), coordinates[indices, 1].max()
        background = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
        axes.annotate(label, anchor, (0, 8), textcoords="offset points", ha="center", weight="bold", bbox=background)
    x_label, y_label = (f"change in {_shorten(delta.delta.metric)}{', %' * delta.is_relative}" for delta in pairs[0])
    axes.set(xlabel=x_label + ", τ" * pairs[0][0].metric.spec.is_correlation, ylabel=y_label)
    return axes


@_render_as_data_url
def plot_examination(examination: Sequence[float], summary: PositionBiasSummary) -> Axes:
    """Plot `examination` by position. If the bias is only bounded, plot the bounds alone, as nothing was measured."""
    axes = _create_axes(2.8)
    positions = np.arange(1, len(examination) + 1)
    upper, lower = positions**-summary.low, positions**-summary.high
    if summary.source == "bounded":
        style = {"facecolor": "none", "edgecolor": "#a9b2c3", "hatch": "//"}
        axes.fill_between(positions, lower, upper, label="not measured: anywhere in this range", **style)  # type: ignore[arg-type]
    elif summary.source == "declared":
        axes.plot(positions, examination, "--", color=_TEXT, label="as declared")
    else:
        axes.fill_between(positions, lower, upper, color=_ACCENT_LIGHT, linewidth=0, label="power law, 95% interval")
        axes.plot(positions, examination, "o-", color=_ACCENT, markersize=3, label="estimate")
    axes.set(xlabel="position", ylabel="examination probability", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    axes.figure.legend(loc="outside upper center", ncols=2)
    return axes


@_render_as_data_url
def plot_sections(definition: Definition, analyses: Sequence[ClassifierAnalysis], names: Sequence[str]) -> Axes:
    """Plot the sections of the two adjustments `names`, with the number of best candidates at each point."""
    axes = _create_axes(3.6)
    lows, highs = np.array([definition.adjustments[name].range for name in names]).T
    size = (highs - lows) / 3
    for cell in ((0, 0), (0, 2), (1, 1), (2, 0), (2, 2)):
        x, y = lows + size * cell
        axes.fill_between([x, x + size[0]], y, y + size[1], color="#e8eef9", linewidth=0)
    default_x, default_y = (definition.adjustments[name].weight for name in names)
    axes.axvline(default_x, color=_TEXT, linestyle=":", linewidth=0.8, zorder=1)
    axes.axhline(default_y, color=_TEXT, linestyle=":", linewidth=0.8, zorder=1)
    sections = [section for analysis in analyses for section in analysis.sections]
    coordinates = np.array([[section.best_weights[name] for name in names] for section in sections])
    for indices in _cluster_points(axes, coordinates, (0.05, 0.07)):
        x, y = coordinates[indices[0]]
        axes.plot(x, y, "o", color=_ACCENT, markersize=13, scalex=False, scaley=False)
        axes.text(x, y, str(len(indices)), color="white", ha="center", va="center_baseline", weight="bold", size=9)
    axes.set(xlabel=_shorten(names[0]), ylabel=_shorten(names[1]))
    return axes


def _create_axes(height_inches: float) -> Axes:
    return Figure((_WIDTH_INCHES, height_inches), layout="constrained").subplots()


def _cluster_points(axes: Axes, coordinates: Floats, label_size: tuple[float, float]) -> list[list[int]]:
    """Group the indices of `coordinates` [point, 2] whose labels would overlap. `label_size` is in axes fractions."""
    scaled = coordinates / np.ptp([axes.get_xlim(), axes.get_ylim()], axis=1) / label_size
    clusters: list[list[int]] = []
    for index, point in enumerate(scaled):
        touching = [cluster for cluster in clusters if (np.abs(scaled[cluster] - point) < 1).all(axis=1).any()]
        clusters = [cluster for cluster in clusters if cluster not in touching]
        clusters.append(sorted([index, *(member for cluster in touching for member in cluster)]))
    return clusters


def _shorten(name: str) -> str:
    printable, half = "".join(filter(str.isprintable, name)), _MAX_LABEL_LENGTH // 2
    return printable if len(printable) <= _MAX_LABEL_LENGTH else f"{printable[:half]}…{printable[1 - half :]}"
