"""The built-in augmentations."""

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import make_noise_image, write_class_directories
from wastebench.datasets.demo import create_demo_dataset
from wastebench.execution.job import Job
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.runs.entry import make_entries
from wastebench_plugins.augmentations.backrep import segment_object
from wastebench_plugins.augmentations.transformations import NNAMOKO

NAMES = [spec.name for spec in get_plugin_manager().list_specs(wastebench.AugmentationSpec)]


def create_training_images(name, tmp_path, seed=0):
    write_class_directories(tmp_path / "backgrounds", {".": 3})
    (entry,), _ = make_entries(
        ["random"], [name], {"backgrounds": tmp_path / "backgrounds"} if "backrep" in name else {}
    )
    return Job(entry, create_demo_dataset().sample(20), seed).get_training_images()


def collect_pixels(images):
    return {image.tobytes() for image in images.stream((24, 32))}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name == "randaugment" else name for name in NAMES]
)
def test_augmented_copies_are_seeded_vary_by_epoch_and_are_fixed_for_caching(name, tmp_path):
    train, other_seed, plain = (
        create_training_images(*arguments) for arguments in ((name, tmp_path), (name, tmp_path, 1), ("none", tmp_path))
    )
    copies, is_random = (2 if name in ("flips", "backrep+plain") else 1), name not in ("none", "flips")
    assert np.array_equal(np.bincount(train.epoch(1).labels), copies * np.bincount(plain.labels))
    assert np.array_equal(train.epoch(1).arrays(32), create_training_images(name, tmp_path).epoch(1).arrays(32))
    assert (collect_pixels(train.epoch(1)) != collect_pixels(train.epoch(2))) == is_random
    assert (collect_pixels(train.epoch(1)) != collect_pixels(other_seed.epoch(1))) == is_random
    assert train.views(3).keys == other_seed.views(3).keys
    assert len(train.views(3)) == len(train) * (3 if is_random else 1)
    assert (set(plain.keys) <= set(train.keys)) == (copies == 2 or name == "none")


def test_a_shuffled_epoch_keeps_each_image_with_its_label(tmp_path):
    train = create_training_images("none", tmp_path)
    label_by_pixels = dict(zip((image.tobytes() for image in train.stream(8)), train.labels, strict=True))
    pairs = [pair for batch in train.epoch(3).labelled_batches(8, 5) for pair in zip(*batch, strict=True)]
    assert (
        [label_by_pixels[image.tobytes()] for image, _ in pairs] == [label for _, label in pairs] != list(train.labels)
    )


def test_the_thirteen_transformations_all_differ():
    image = np.asarray(make_noise_image(0))
    views = {apply(image, np.random.default_rng(0)).tobytes() for apply in NNAMOKO.values()}
    assert len(views - {image.tobytes()}) == 13


def test_backrep_keeps_a_clear_object_that_shows_only_by_its_edges():
    image = np.tile(np.linspace(190, 230, 200, dtype=np.uint8)[:, None, None], (1, 200, 3))
    image[60:140, [70, 71, 128, 129]] -= 40
    image[[60, 61, 138, 139], 70:130] -= 40
    opacity = segment_object(image)
    assert opacity[65:135, 75:125].min() > 0.99
    assert opacity.mean() < 0.16


@pytest.mark.parametrize("label", ["glass", "paper", "plastic"])
def test_backrep_keeps_the_detail_of_real_objects_and_drops_their_backdrop(label, shared_data):
    edge_opacities, areas = [], []
    for file in sorted((shared_data / "compostnet/ds_clean_7" / label).iterdir())[::10]:
        image = np.asarray(Image.open(file).resize((224, 224)))
        is_edge, opacity = np.hypot(*np.gradient(image.mean(axis=2))) > 10, segment_object(image)
        edge_opacities.append(opacity[is_edge].mean() if is_edge.any() else 1)
        areas.append(opacity.mean())
    assert np.quantile(edge_opacities, 0.1) > 0.9
    assert np.median(areas) < 0.8
