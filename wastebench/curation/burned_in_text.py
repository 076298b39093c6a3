"""python -m wastebench.curation.burned_in_text: tests whether on-frame text predicts marine's labels.

A random forest gets only the narrow, high-contrast lines at the top and bottom of a frame. The test set is unused.
"""

import cv2
import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from tabulate import tabulate

from ..datasets.fetching import ensure_fetched
from ..datasets.manifest import Row
from ..ingest.resolver import resolve_dataset
from ..metrics.bootstrap import REPLICATES, compute_interval

STROKE_CONTRAST = 40


def extract_text_features(frame: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    stroke_contrast = np.maximum(
        *(cv2.morphologyEx(grey, operation, np.ones((1, 5))) for operation in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT))
    )
    band_height = round(0.28 * len(grey))
    text = np.vstack([stroke_contrast[:band_height], stroke_contrast[-band_height:]]) > STROKE_CONTRAST
    return cv2.resize(text.astype(np.float32), (160, 50), interpolation=cv2.INTER_AREA).ravel()


def summarize_accuracy(name: str, rows: list[Row], labels: np.ndarray, predictions: np.ndarray) -> tuple[object, ...]:
    """Returns accuracy, majority-class accuracy, and a bootstrap interval over days for their difference."""
    majority_class = np.bincount(labels).argmax()
    days = np.unique([row.group for row in rows], return_inverse=True)[1]
    gains, sizes = np.bincount(days, (predictions == labels) * 1.0 - (labels == majority_class)), np.bincount(days)
    resampled_days = np.random.RandomState(0).randint(len(sizes), size=(REPLICATES, len(sizes)))
    low, high = compute_interval(gains[resampled_days].sum(axis=1) / sizes[resampled_days].sum(axis=1))
    return name, np.mean(predictions == labels), np.mean(labels == majority_class), low, high


def main() -> None:
    dataset = resolve_dataset("marine")
    ensure_fetched(dataset)
    rows = dataset.get_shuffled_rows("train") + dataset.get_shuffled_rows("val")
    images, train_count = dataset.get_labelled_images(rows), len(dataset.get_split("train"))
    features, labels = np.stack([extract_text_features(frame) for frame in images]), images.labels
    forest = RandomForestClassifier(50, n_jobs=-1, random_state=0)
    table = [
        summarize_accuracy(name, rows, labels, cross_val_predict(forest, features, labels, cv=folds))
        for name, folds in (
            ("five folds by frame", KFold(5, shuffle=True, random_state=0).split(labels)),
            ("five folds by day", GroupKFold(5).split(labels, groups=[row.group for row in rows])),
        )
    ]
    predictions = forest.fit(features[:train_count], labels[:train_count]).predict(features[train_count:])
    table.append(summarize_accuracy("train, then val", rows[train_count:], labels[train_count:], predictions))
    print(tabulate(table, ("split", "accuracy", "majority class", "gain from", "to"), floatfmt=".3f"))


if __name__ == "__main__":
    main()
