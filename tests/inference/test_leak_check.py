from types import SimpleNamespace

import pytest

from wastebench.datasets.manifest import HOLDOUT, Manifest, Row
from wastebench.inference import leak_check


@pytest.mark.parametrize(
    ("splits", "expected"),
    [(["train", HOLDOUT, "test"], {"train", HOLDOUT}), (["train", "val", HOLDOUT], {"train", "val"})],
)
def test_the_images_that_selected_a_model_count_as_training_data(splits, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(leak_check, "_find_images", lambda run: None)
    run = SimpleNamespace(
        read_manifest=lambda: Manifest(tuple(Row(split, split, "glass", split, split) for split in splits)),
        record=SimpleNamespace(origin=None),
        fingerprint=SimpleNamespace(dataset="demo"),
        directory=tmp_path,
    )
    ((images, _),) = leak_check.collect_training_images(run)
    assert {row.split for row in images.rows} == expected
