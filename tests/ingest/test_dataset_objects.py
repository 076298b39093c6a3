import pytest

import wastebench
from tests.helpers import make_noise_image, write_class_directories
from wastebench.datasets.options import DEFAULT_OPTIONS
from wastebench.ingest.resolver import resolve_as_test_set, resolve_dataset
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.dataset_lookup import filter_by_datasets, find_run_dataset


def test_an_unchanged_object_is_the_same_dataset(tmp_path):
    assert resolve_dataset(wastebench.load_dataset("demo")).name == "demo"
    write_class_directories(tmp_path / "d", {"glass": 6, "metal": 6})
    dataset = resolve_dataset(wastebench.load_dataset(tmp_path / "d", folds=3))
    assert (dataset.name, dataset.origin.source) == ("d-folds3", str(tmp_path / "d"))


def test_a_filtered_object_keeps_its_splits_and_groups():
    original = resolve_dataset("demo").manifest
    subsets = wastebench.load_dataset("demo").filter(lambda label: label < 2, input_columns="label")
    wastebench.evaluate("random", subsets)
    (run,) = filter_by_datasets(list_stored_runs(), [subsets], DEFAULT_OPTIONS)
    assert (run.fingerprint.dataset, run.record.registered_dataset) == ("demo-modified", False)
    rows, expected = (
        find_run_dataset(run).manifest.rows,
        [row for row in original.rows if row.label in original.class_names[:2]],
    )
    assert [row[:4] for row in rows] == [row[:4] for row in expected]
    assert len({row.group for row in rows}) == len({row.group for row in expected})
    assert len(resolve_as_test_set(subsets["test"]).manifest.rows) == len(subsets["test"])


def test_any_dataset_of_images_and_labels():
    import datasets

    subset = datasets.Dataset.from_dict({"image": [*map(make_noise_image, range(12))], "label": ["can", "box"] * 6})
    dataset = resolve_dataset(subset)
    assert (dataset.manifest.class_names, list(dataset.manifest.sizes)) == (("box", "can"), ["train", "val", "test"])
    with pytest.raises(wastebench.WastebenchError, match="streaming"):
        resolve_dataset(subset.to_iterable_dataset())
    with pytest.raises(wastebench.WastebenchError, match="not dict"):
        resolve_dataset({})
