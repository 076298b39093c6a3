"""Ranks probable label errors by the out-of-fold predictions of a classifier, cross-validated by group."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..datasets.dataset import Dataset
from ..datasets.manifest import Row, get_fold_names
from ..datasets.splits import split_groups
from ..utils.drawing import TILE_SIZE, draw_contact_sheet
from ..utils.errors import WastebenchError

# Kernel ridge regression with an RBF kernel, which detected more injected label errors than linear classifiers.
FOLD_COUNT = 20
KERNEL_GAMMA, RIDGE_PENALTY = 1.5, 0.03
MAX_LANDMARKS = 2000  # for the Nyström approximation, which keeps time and memory linear
BLOCK_SIZE = 4096
MAX_SHOWN = 48


@dataclass(frozen=True)
class LabelError:
    path: str
    label: str
    likelier: str  # the suggested label
    margin: float  # its score minus that of `label`: about 1 if the classifier is confident


def find_label_errors(rows: Sequence[Row], features: np.ndarray) -> list[LabelError]:
    """Return the `rows` for which another class scores higher than the label, by decreasing margin."""
    class_names, labels = np.unique([row.label for row in rows], return_inverse=True)
    groups: dict[str, list[str]] = {}
    for row in rows:
        groups.setdefault(row.group, []).append(row.label)
    if len(class_names) < 2 or len(groups) < 2:
        raise WastebenchError("--labels needs at least two classes, and two groups of images.")
    fold_by_group = split_groups(groups, dict.fromkeys(get_fold_names(FOLD_COUNT), 1 / FOLD_COUNT))
    folds = np.unique([fold_by_group[row.group] for row in rows], return_inverse=True)[1]
    suggested_labels, margins = _KernelRidge(features, rows).find_competitors(labels, folds)
    return [
        LabelError(
            rows[index].id,
            rows[index].label,
            str(class_names[suggested_labels[index]]),
            round(float(margins[index]), 3),
        )
        for index in np.argsort(-margins, kind="stable")
        if margins[index] > 0
    ]


class _KernelRidge:
    def __init__(self, features: np.ndarray, rows: Sequence[Row]) -> None:
        self._points = (features - features.mean(axis=0)) / (features.std(axis=0) + 1e-6)
        self._points /= np.maximum(np.linalg.norm(self._points, axis=1, keepdims=True), 1e-6)
        self._landmarks = self._points[
            sorted(range(len(rows)), key=lambda index: rows[index].image_key)[:MAX_LANDMARKS]
        ]
        landmark_kernel = np.exp(KERNEL_GAMMA * (self._landmarks @ self._landmarks.T - 1).astype(np.float64))
        self._penalty = RIDGE_PENALTY * (landmark_kernel + 1e-3 * np.eye(len(landmark_kernel)))

    def _iterate_kernel_blocks(self, members: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(members), BLOCK_SIZE):
            block = members[start : start + BLOCK_SIZE]
            yield block, np.exp(KERNEL_GAMMA * (self._points[block] @ self._landmarks.T - 1).astype(np.float64))

    def _compute_normal_equations(self, members: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = np.eye(labels.max() + 1) - 1 / (labels.max() + 1)
        gram, moments = np.zeros_like(self._penalty), np.zeros((len(self._penalty), len(targets)))
        for block, kernel in self._iterate_kernel_blocks(members):
            gram += kernel.T @ kernel
            moments += kernel.T @ targets[labels[block]]
        return gram, moments

    def find_competitors(self, labels: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's best other class and its margin over the label, training on all other folds."""
        gram, moments = self._compute_normal_equations(np.arange(len(labels)), labels)
        competitors, margins = np.zeros_like(labels), np.zeros(len(labels))
        for fold in np.unique(folds):
            members = np.flatnonzero(folds == fold)
            fold_gram, fold_moments = self._compute_normal_equations(members, labels)
            weights = np.linalg.solve(gram - fold_gram + self._penalty, moments - fold_moments)
            for block, kernel in self._iterate_kernel_blocks(members):
                scores, label_indices = kernel @ weights, (np.arange(len(block)), labels[block])
                label_scores = scores[label_indices]
                scores[label_indices] = -np.inf
                competitors[block], margins[block] = scores.argmax(axis=1), scores.max(axis=1) - label_scores
        return competitors, margins


def draw_label_errors(dataset: Dataset, suspects: Sequence[LabelError], file: Path) -> None:
    rows = {row.id: row for row in dataset.manifest.rows}
    shown = suspects[:MAX_SHOWN]
    images = dataset.get_images([rows[suspect.path] for suspect in shown]).stream(TILE_SIZE)
    captions = [f"{suspect.path}\n{suspect.label[:10]} → {suspect.likelier[:10]}?" for suspect in shown]
    title = f"{dataset.name}: the first {len(shown)} of {len(suspects):,} suspect labels, row by row"
    draw_contact_sheet(title, list(zip(images, captions, strict=True)), 8, file)
