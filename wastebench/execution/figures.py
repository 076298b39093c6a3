"""A run's figures: confusion matrix, per-class F1, accuracy against coverage, misclassifications, curves and t-SNE."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Row
from ..metrics.predictions import Predictions
from ..metrics.scoring import Scores
from ..utils.drawing import TEXT_COLOUR, TILE_SIZE, create_canvas, draw_contact_sheet, load_font, truncate_start

MAX_MISCLASSIFICATIONS = 24
BLUE = np.array([9, 105, 218])
MAX_CACHED_TILES = 512

_tiles: dict[str, np.ndarray] = {}  # by image key, since the runs of a grid misclassify many of the same images


def draw_confusion(scores: Scores, title: str, file: Path) -> None:
    names = [truncate_start(name, 16) for name in scores.per_class]
    cell_size = max(2, min(76, 1500 // len(names)))
    left, top = 130, 76
    canvas, draw = create_canvas(left + cell_size * len(names) + 16, top + cell_size * len(names) + 16, title)
    draw.text((8, 30), "rows: true class; columns: predicted class; colour: fraction of the row", "grey", load_font(11))
    for row, counts in enumerate(scores.confusion):
        y = top + row * cell_size
        if cell_size >= 12:
            draw.text((left - 6, y + cell_size / 2), names[row], TEXT_COLOUR, load_font(12), "rm")
            draw.text(
                (left + (row + 0.5) * cell_size, top - 6),
                truncate_start(names[row], cell_size // 6),
                TEXT_COLOUR,
                load_font(11),
                "mb",
            )
        for column in np.flatnonzero(counts).tolist():
            x, fraction = left + column * cell_size, counts[column] / sum(counts)
            draw.rectangle(
                (x, y, x + cell_size - 1, y + cell_size - 1),
                tuple((245 + (BLUE - 245) * fraction).astype(int).tolist()),
            )
            if cell_size >= 24:
                text_colour = "white" if fraction > 0.6 else TEXT_COLOUR
                draw.text((x + cell_size / 2, y + cell_size / 2), str(counts[column]), text_colour, load_font(13), "mm")
    draw.rectangle((left, top, left + cell_size * len(names), top + cell_size * len(names)), outline="lightgrey")
    canvas.save(file, compress_level=1)


def draw_f1(scores: Scores, title: str, file: Path) -> None:
    left, width, row_height = 130, 400, 26
    canvas, draw = create_canvas(left + width + 130, 46 + row_height * len(scores.per_class), title)
    for index, (name, values) in enumerate(scores.per_class.items()):
        y = 38 + index * row_height
        draw.text((left - 6, y + 9), truncate_start(name, 16), TEXT_COLOUR, load_font(12), "rm")
        if "f1" not in values:
            draw.text((left, y + 9), "undefined (n=0)", "grey", load_font(12), "lm")
            continue
        draw.rectangle((left, y, left + width, y + 18), "#eef1f4")
        draw.rectangle((left, y, left + width * values["f1"], y + 18), tuple(BLUE.tolist()))
        draw.text(
            (left + width + 8, y + 9),
            f"{values['f1']:.1%} (n={values['support']:.0f})",
            TEXT_COLOUR,
            load_font(12),
            "lm",
        )
    canvas.save(file, compress_level=1)


def draw_coverage(scores: Scores, title: str, file: Path) -> None:
    left, top, width, height = 56, 58, 440, 260
    canvas, draw = create_canvas(left + width + 24, top + height + 46, title)
    error = scores.metrics["calibration_error"]
    draw.text((8, 30), f"selective accuracy; expected calibration error {error:.1%}", "grey", load_font(11))
    y_min = min(0.9, np.floor(10 * min(accuracy for _, accuracy in scores.accuracy_by_coverage)) / 10)
    for tick in np.linspace(0, 1, 6):
        x, y = left + tick * width, top + (1 - tick) * height
        draw.line((left, y, left + width, y), "#eef1f4")
        draw.line((x, top, x, top + height), "#eef1f4")
        draw.text((left - 6, y), f"{y_min + tick * (1 - y_min):.0%}", TEXT_COLOUR, load_font(11), "rm")
        draw.text((x, top + height + 6), f"{tick:.0%}", TEXT_COLOUR, load_font(11), "mt")
    draw.text((left + width / 2, top + height + 26), "coverage", TEXT_COLOUR, load_font(12), "mt")
    points = [(left + x * width, top + (1 - y) / (1 - y_min) * height) for x, y in scores.accuracy_by_coverage]
    draw.line(points, tuple(BLUE.tolist()), 2)
    for point in points:
        draw.circle(point, 3, tuple(BLUE.tolist()))
    canvas.save(file, compress_level=1)


def _read_tiles(dataset: Dataset, rows: Sequence[Row]) -> list[np.ndarray]:
    if len(_tiles) > MAX_CACHED_TILES:
        _tiles.clear()
    missing = [row for row in rows if row.image_key not in _tiles]
    _tiles.update(zip([row.image_key for row in missing], dataset.get_images(missing).stream(TILE_SIZE), strict=True))
    return [_tiles[row.image_key] for row in rows]


def draw_misclassifications(dataset: Dataset, split: str, predictions: Predictions, title: str, file: Path) -> None:
    """Draws a contact sheet of the most confident misclassifications on `split`."""
    rows, names = dataset.get_split(split), dataset.manifest.class_names
    probabilities = predictions.probabilities
    confidence = np.ones(len(rows)) if probabilities is None else probabilities.max(axis=1)
    misclassified = np.flatnonzero(predictions.classes != dataset.manifest.split_labels[split])
    most_confident = misclassified[np.argsort(-confidence[misclassified], kind="stable")][
        :MAX_MISCLASSIFICATIONS
    ].tolist()
    captions = [
        f"true: {rows[index].label}\npred: {names[predictions.classes[index]]}"
        + ("" if probabilities is None else f" {confidence[index]:.0%}")
        for index in most_confident
    ]
    images = _read_tiles(dataset, [rows[index] for index in most_confident])
    draw_contact_sheet(
        f"{title} ({len(most_confident)} of {len(misclassified):,})", list(zip(images, captions, strict=True)), 6, file
    )


def draw_curves(epochs: Sequence[dict[str, Any]], title: str, file: Path) -> None:
    """Plots each metric by epoch. `NAME` and `val_NAME` share a panel."""
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for epoch in epochs for name in epoch["metrics"]))
    panels = list(dict.fromkeys(name.removeprefix("val_") for name in names))[:6]
    figure = Figure((4.5 * len(panels), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for panel, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        for name, label in ((panel, "training"), (f"val_{panel}", "validation")):
            if points := [(epoch["epoch"], epoch["metrics"][name]) for epoch in epochs if name in epoch["metrics"]]:
                axes.plot(*zip(*points, strict=True), ".-", label=label)
        axes.set_xlabel("epoch")
        axes.set_ylabel(panel, parse_math=False)
        axes.legend()
    file.parent.mkdir(exist_ok=True)  # a run without held-out images has written no other artifact
    figure.savefig(file)


def plot_tsne(features: np.ndarray, labels: np.ndarray, names: Sequence[str], title: str, file: Path) -> None:
    from matplotlib.figure import Figure
    from sklearn.manifold import TSNE

    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    figure = Figure((7, 6), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        axes.scatter(points[labels == index, 0], points[labels == index, 1], s=8, label=name.replace("$", r"\$"))
    axes.set_title(title, parse_math=False)
    axes.set(xticks=[], yticks=[])
    axes.legend(markerscale=2)
    figure.savefig(file)
