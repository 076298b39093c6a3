"""`extract_features`, and the commands that reuse its cache."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers.exports import write_dataset
from wastebench import WastebenchError
from wastebench.cli.main import main


def list_cache_files(data_directory):
    return {file for file in (data_directory / "cache").rglob("*") if file.is_file()}


@pytest.fixture
def dataset(install_plugin, mlflow_store, tmp_path):
    install_plugin("small_backbones")
    return write_dataset(tmp_path / "images", ("blue", "lime", "red"))


@pytest.mark.slow
def test_a_backbone_and_its_run_give_the_same_cached_features(dataset, data_directory):
    (result,) = wastebench.evaluate("mean-colour-lr", dataset, group_by="none")
    assert (cache_files := list_cache_files(data_directory))
    everything = wastebench.extract_features("mean-colour", dataset, group_by="none")
    test_set = wastebench.extract_features(result, dataset, "test", group_by="none")
    assert list_cache_files(data_directory) == cache_files
    assert (everything.features.shape, len(test_set.ids)) == ((60, 3), result.n_test)
    assert list(everything.class_names[everything.labels]) == [name.split("/")[0] for name in everything.ids]
    assert list(everything.features.argmax(axis=1)) == list(2 - everything.labels)  # blue is the last channel
    assert np.array_equal(test_set.features, everything.features[everything.splits == "test"])

    command = ["features", "mean-colour", "--dataset", str(dataset), "--group-by", "none", "--out", "features.npz"]
    Path("features.npz").write_text("the user's file")
    assert main(command) == 1
    assert main([*command, "--overwrite"]) == 0
    with np.load("features.npz") as stored:
        assert all(np.array_equal(stored[name], array) for name, array in vars(everything).items())
    with pytest.raises(WastebenchError, match="no split 'tset'"):
        wastebench.extract_features("mean-colour", dataset, "tset", group_by="none")


@pytest.mark.slow
def test_cross_validating_a_head_supports_a_target_that_validation_alone_cant(dataset):
    (result,) = wastebench.evaluate("mean-colour-lr", dataset, group_by="none")
    record = wastebench.export(result, out="sorter", accuracy=0.85)
    counts = record.rule.counts
    assert counts["val"].image_count < 15  # the fewest that support 0.85
    assert counts["out-of-fold"].image_count + counts["val"].image_count + result.n_test == 60
    with Image.open(dataset / "red/0.png") as image:
        for model in (result, record):
            predictions = wastebench.predict(model, [image, Image.new("RGB", (9, 9), "yellow")], accuracy=0.8)
            assert [(row["image"], row["reason"]) for row in predictions[1:]] == [(1, "out of distribution")]
            assert max(predictions[0]["probabilities"], key=predictions[0]["probabilities"].get) == "red"
