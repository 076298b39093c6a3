"""The bias and the stability of the automatic split, for docs/splits.md.

Set BENCHMARK_MARINE to TrashCan's `original_data` directory, and BENCHMARK_REALWASTE to RealWaste's class directories.
"""

import os
import random
import re
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from sklearn.metrics import recall_score

import wastebench
from wastebench.curation.marine import get_video_name, read_frame_label
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.input_source import InputSource
from wastebench.ingest.manifest_builder import ManifestBuilder
from wastebench_plugins.heads.classical import fit_logistic

SEEDS = range(400, 416)
SAMPLE_SIZE, RUN_LENGTH, RUN_MARGIN = 700, 20, 5


@cache
def list_labels(source, directory):
    """Return the label of each file, in capture order."""
    if source == "marine":
        files = sorted((directory / "images").iterdir())
        labels = {file: read_frame_label(directory / "annotations" / f"{file.name}.json") for file in files}
        return {file: label for file, label in labels.items() if label}
    files = sorted(directory.glob("*/*.jpg"), key=lambda file: (file.parent, int(re.findall(r"\d+", file.name)[-1])))
    return {file: file.parent.name for file in files}


@pytest.fixture
def labels(source, request):
    if source == "compostnet":
        return list_labels(source, request.getfixturevalue("shared_data") / "compostnet/ds_clean_7")
    if not (directory := os.environ.get(variable := f"BENCHMARK_{source.upper()}")):
        pytest.skip(f"set {variable}")
    return list_labels(source, Path(directory))


def link_files(files_by_id, directory):
    for image_id, file in files_by_id.items():
        (directory / image_id).parent.mkdir(exist_ok=True)
        (directory / image_id).symlink_to(file)


def build_splits(files_by_id, group_by=None):
    """Return the split of each file, as `evaluate` assigns it in a directory with these paths."""
    with TemporaryDirectory() as directory:
        link_files(files_by_id, Path(directory))
        with InputSource(directory) as source:
            manifest = ManifestBuilder(directory, source.listing, DatasetOptions(group_by=group_by)).build_splits()
    return {files_by_id[row.id]: row.split for row in manifest.rows}


def extract_features(labels, directory):
    """Return the features of each file, except for exact duplicates."""
    files_by_id = {f"{label}/{file.name}": file for file, label in labels.items()}
    link_files(files_by_id, directory)
    # With a group for each image, near duplicates are kept.
    lines = [f"{image_id},{labels[file]},{image_id}" for image_id, file in files_by_id.items()]
    (directory / "labels.csv").write_text("\n".join(["path,label,group", *lines]))
    extracted = wastebench.extract_features("mobilenetv2", directory / "labels.csv")
    return {files_by_id[image_id]: row for image_id, row in zip(extracted.ids, extracted.features, strict=True)}


def sample_videos(labels, rng, stride):
    frames = defaultdict(list)
    for file in labels:
        frames[get_video_name(file.name)].append(file)
    videos, sample = rng.sample(sorted(frames), len(frames)), []
    while len(sample) < SAMPLE_SIZE:
        sample += frames[videos.pop()][::stride]
    # A class with fewer than three videos can't be split by video.
    video_counts = Counter(label for label, _ in {(labels[file], get_video_name(file.name)) for file in sample})
    unseen = [file for video in videos for file in frames[video]]
    return [sorted(file for file in files if video_counts[labels[file]] >= 3) for files in (sample, unseen)]


def sample_runs(labels, rng, _):
    sample, unseen = [], []
    for label in sorted(set(labels.values())):
        files = [file for file in labels if labels[file] == label]
        run_count = max(3, round(SAMPLE_SIZE / RUN_LENGTH * len(files) / len(labels)))
        starts = sorted(rng.sample(range(0, len(files) - RUN_LENGTH, RUN_LENGTH), run_count))
        sample += [file for start in starts for file in files[start : start + RUN_LENGTH]]
        nearby = {index for start in starts for index in range(start - RUN_MARGIN, start + RUN_LENGTH + RUN_MARGIN)}
        unseen += [file for index, file in enumerate(files) if index not in nearby]
    return sample, unseen


def sample_images(labels, rng, _):
    files = rng.sample(list(labels), len(labels))
    return files[:SAMPLE_SIZE], files[SAMPLE_SIZE:]


def compute_bias(splits, unseen, labels, features):
    """Return the balanced accuracy on the test split minus that on `unseen`, in points."""
    train, test, unseen = (
        [file for file in files if file in features]
        for files in (*([file for file in splits if splits[file] == name] for name in ("train", "test")), unseen)
    )
    classes, targets = np.unique([labels[file] for file in train], return_inverse=True)
    head = fit_logistic(np.array([features[file] for file in train]), targets, 1.0)
    tested_classes = sorted({labels[file] for file in test} & {labels[file] for file in unseen})

    def compute_balanced_accuracy(files):
        inputs = (np.array([features[file] for file in files]) - head["mean"]) / head["scale"]
        predicted = classes[(inputs @ head["kernel0"] + head["bias0"]).argmax(axis=1)]
        return recall_score([labels[file] for file in files], predicted, labels=tested_classes, average="macro")

    return 100 * (compute_balanced_accuracy(test) - compute_balanced_accuracy(unseen))


@pytest.mark.parametrize(
    ("source", "stride", "naming"),
    [
        ("marine", 1, "numbered"),
        ("marine", 3, "numbered"),
        ("marine", 1, "shuffled"),
        ("marine", 3, "shuffled"),
        ("realwaste", 1, "original"),
        ("compostnet", 1, "original"),
    ],
)
def test_bias(source, stride, naming, labels, tmp_path, print_table):
    features = extract_features(labels, tmp_path)
    draw_sample = {"marine": sample_videos, "realwaste": sample_runs, "compostnet": sample_images}[source]
    measurements = {"auto": [], "none": []}
    for seed in SEEDS:
        sample, unseen = draw_sample(labels, rng := random.Random(f"{source} {seed}"), stride)
        if naming == "shuffled":
            rng.shuffle(sample)
        files_by_id = {
            f"{labels[file]}/{file.name if naming == 'original' else f'img_{number}.jpg'}": file
            for number, file in enumerate(sample)
        }
        for group_by, values in measurements.items():
            splits = build_splits(files_by_id, group_by)
            test_percent = 100 * Counter(splits.values())["test"] / len(splits)
            values.append((compute_bias(splits, unseen, labels, features), test_percent))
    rows = []
    for group_by, values in measurements.items():
        bias, percent = np.transpose(values)
        rows.append((group_by, bias.mean(), bias.std(ddof=1) / len(bias) ** 0.5, percent.min(), percent.max()))
    print_table(("--group-by", "bias", "standard error", "min test %", "max test %"), rows)


@pytest.mark.parametrize("source", ["compostnet", "realwaste", "marine"])
@pytest.mark.parametrize(("count", "added_count", "relabelled_count"), [(600, 0, 20), (180, 10, 0)])
def test_stability(labels, count, added_count, relabelled_count, print_table):
    retained = []
    for seed in SEEDS:
        rng = random.Random(seed)
        sample = rng.sample(list(labels), count + added_count)
        class_sizes = Counter(labels[file] for file in sample[:count])
        classes = {label for label, size in class_sizes.items() if size >= 5}
        before = {file: labels[file] for file in sample[:count] if labels[file] in classes}
        after = {file: labels[file] for file in sample if labels[file] in classes}
        after |= {file: rng.choice(sorted(classes - {labels[file]})) for file in list(before)[:relabelled_count]}
        old, new = (build_splits({f"{edit[file]}/{file.name}": file for file in edit}) for edit in (before, after))
        retained.append(100 * np.mean([new.get(file) == "test" for file in old if old[file] == "test"]))
    print_table(("test images retained, mean %", "minimum %"), [(np.mean(retained), min(retained))])
