"""Draws learning curves and confusion matrices as vector graphics."""

import io
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, pairwise
from math import ceil, log2
from typing import TYPE_CHECKING, Any

import numpy as np

from .pareto import GRID_COLOUR, STYLE, SVG_METADATA, WIDTH

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CLASSES_IN_GRID, MAX_ANNOTATED_CLASSES, MAX_LABELLED_CLASSES = 10, 25, 60
MAX_CLASS_NAME_LENGTH, MAX_TITLE_LENGTH = 24, 45
END_GAP = 1.3  # in doublings, between the few-shot range and each end of a learning curve


@contextmanager
def _create_figure(height: float, file_format: str, stream: io.BytesIO) -> Iterator[Figure]:
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", STYLE, {"font.size": 9, "svg.hashsalt": "wastebench"}]):
        yield (figure := Figure((WIDTH, height), layout="constrained"))
        figure.savefig(stream, format=file_format, metadata=SVG_METADATA if file_format == "svg" else None)


def render_learning_curves(curves: Mapping[str, Mapping[int | None, Sequence[float]]], file_format: str) -> bytes:
    """`curves` holds each entry's macro F1 per draw, by rising number of shots. None is the full training set."""
    all_shots = {shots for curve in curves.values() for shots in curve}
    positions: dict[int | None, float] = {shots: log2(shots) for shots in filter(None, all_shots)}
    positions |= {0: min(positions.values()) - END_GAP, None: max(positions.values()) + END_GAP}
    with _create_figure(2.9 + 0.17 * ceil(len(curves) / 2), file_format, stream := io.BytesIO()) as figure:
        axes = figure.subplots()
        handles: list[Any] = []
        for index, (curve, marker) in enumerate(zip(curves.values(), cycle("os^Dv<>"))):
            colour, x = f"C{index}", np.array([positions[shots] for shots in curve])
            means = np.array([100 * np.mean(scores) for scores in curve.values()])
            deviations = [100 * np.std(scores, ddof=1) if len(scores) > 1 else np.nan for scores in curve.values()]
            handles.append(
                axes.errorbar(x, means, deviations, fmt=marker, color=colour, markersize=4, capsize=2.5, linewidth=0.9)
            )
            for start, pair in enumerate(pairwise(curve)):
                # The ends are not to scale.
                axes.plot(x[start : start + 2], means[start : start + 2], "-" if all(pair) else ":", color=colour)
        ticks = {positions[shots]: "all" if shots is None else str(shots) for shots in all_shots}
        axes.set_xticks([*ticks], [*ticks.values()])
        axes.set(xlabel="training images per class", ylabel="macro F1, %")
        axes.grid(color=GRID_COLOUR)
        labels = [textwrap.fill(name, MAX_TITLE_LENGTH) for name in curves]
        figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    return stream.getvalue()


def render_confusion_matrices(
    matrices: Sequence[tuple[str, np.ndarray]], class_names: Sequence[str], file_format: str
) -> bytes:
    """`matrices` holds titles and counts, with a row per true class."""
    is_large = len(class_names) > MAX_CLASSES_IN_GRID
    column_count, row_count = min(2, len(matrices)), ceil(len(matrices) / 2)
    height = WIDTH if is_large else WIDTH / 2 * row_count
    with _create_figure(height, file_format, stream := io.BytesIO()) as figure:
        for index, (title, counts) in enumerate(matrices, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            axes.set_title(textwrap.fill(title, MAX_TITLE_LENGTH), fontsize=9)
            _draw_confusion_matrix(axes, counts, class_names)
    return stream.getvalue()


def _draw_confusion_matrix(axes: Axes, counts: np.ndarray, class_names: Sequence[str]) -> None:
    from matplotlib.collections import PolyCollection

    class_count = len(class_names)
    percentages = 100 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    rows, columns = np.nonzero(counts)
    values = percentages[rows, columns]
    # A polygon per non-zero cell: `imshow` would embed a bitmap, and `pcolormesh` a path for every pair of classes.
    corners = np.stack([columns, rows], axis=1)[:, None] + [(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]
    axes.add_collection(PolyCollection(corners, array=values, cmap="Blues", clim=(0, 100), linewidths=0))
    if class_count <= MAX_ANNOTATED_CLASSES:
        for row, column, value in zip(rows, columns, values, strict=True):
            text, colour = f"{value:.0f}" if value >= 1 else "<1", "white" if value > 55 else "black"
            axes.text(column, row, text, color=colour, ha="center", va="center", fontsize=7, in_layout=False)
    axes.set(xlim=(-0.5, class_count - 0.5), ylim=(class_count - 0.5, -0.5), aspect="equal")
    axes.set(xlabel="predicted class", ylabel="true class")
    axes.spines[:].set_visible(True)
    if class_count <= MAX_LABELLED_CLASSES:
        labels = [
            name if len(name) <= MAX_CLASS_NAME_LENGTH else f"{name[: MAX_CLASS_NAME_LENGTH - 3]}..."
            for name in class_names
        ]
        font_size = 8 if class_count <= MAX_ANNOTATED_CLASSES else 5.5
        axes.set_xticks(range(class_count), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=font_size)
        axes.set_yticks(range(class_count), labels, fontsize=font_size)
