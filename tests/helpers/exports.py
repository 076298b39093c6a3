"""Trains small models for export tests, and compares predictions."""

import pytest
from PIL import Image

import wastebench
from tests.helpers import encode_image, make_noise_image, write_file


def write_dataset(directory, colors, convert=encode_image, suffix="png"):
    """Each class is named after its tint."""
    for class_index, color in enumerate(colors):
        for index in range(20):
            image = make_noise_image(100 * class_index + index)
            tinted = Image.blend(image, Image.new("RGB", image.size, color), 0.6)
            write_file(directory / color / f"{index}.{suffix}", convert(tinted))
    return directory


def train_model(directory, colors=("blue", "lime", "red"), model="centroid", **options):
    (result,) = wastebench.evaluate(model, write_dataset(directory, colors, **options), group_by="none")
    return result.run_id


def predict_classes(run, files, **options):
    return [result["prediction"] for result in wastebench.predict(run, files, **options)]


def predict_top_class(run, files, **options):
    results = wastebench.predict(run, files, **options)
    return [result["prediction"] for result in results], [max(result["probabilities"].values()) for result in results]


def assert_same_predictions(actual, expected, tolerance=0.01):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=tolerance)
