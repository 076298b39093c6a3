from pathlib import Path

import pytest

import wastebench
from tests.helpers import create_scored_run, encode_image, make_noise_image, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest, Row
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.resolver import resolve_dataset
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.dataset_lookup import find_training_dataset, format_evaluate_command, lookup_dataset
from wastebench.utils.files import hash_bytes

FILES = [encode_image(make_noise_image(index)) for index in range(13)]
ROWS = [
    Row(f"{index}.png", hash_bytes(data), "xy"[index % 2], ("train", "val", "test")[index % 3], str(index))
    for index, data in enumerate(FILES)
]


@pytest.fixture(autouse=True)
def versioned_dataset(tmp_path, site_directory, install_plugin):
    """Version 2 drops the first image and adds the last."""
    write_file(site_directory / "bins/manifest-v1.csv", Manifest.from_rows(ROWS[:-1]).text.encode())
    write_file(site_directory / "bins/manifest.csv", Manifest.from_rows(ROWS[1:]).text.encode())
    write_file(site_directory / "bins/sources.toml", b"version = 2")
    for index, data in enumerate(FILES):
        write_file(tmp_path / ("new" if index == 12 else "old") / f"{index}.png", data)
    install_plugin("versioned_dataset")


@pytest.mark.parametrize(
    ("name", "expected_name", "version"),
    [
        ("bins", "bins", "v2"),
        ("bins@2", "bins", "v2"),
        ("bins@1", "bins", "v1"),
        ("bins@v1", "bins", "v1"),
        ("bins-folds3@v1", "bins-folds3", "v1"),
        ("bins-sample99@1", "bins-sample99", "v1"),
    ],
)
def test_a_version_selects_its_manifest(name, expected_name, version):
    dataset = lookup_dataset(name)
    assert (dataset.name, dataset.version) == (expected_name, version)
    assert ("0.png" in {row.id for row in dataset.manifest.rows}) == (version == "v1")


@pytest.mark.parametrize(
    ("name", "message"),
    [("bins@3", "no version 3. It has bins@2, bins@1"), ("bns@1", "Did you mean 'bins'"), ("demo@1", "Omit @1")],
)
def test_an_unknown_version_is_rejected_with_a_remedy(name, message):
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(name)


def test_a_new_version_needs_only_its_new_images_and_old_runs_keep_their_version(tmp_path):
    with pytest.raises(WastebenchError, match="datasets fetch bins@1 --from"):
        wastebench.fetch_dataset("bins@1")
    wastebench.fetch_dataset("bins@1", tmp_path / "old")
    assert wastebench.fetch_dataset("bins", tmp_path / "new") == wastebench.verify_dataset("bins") == 12
    results = wastebench.evaluate("majority", ["bins@1", "bins"])
    assert [result.dataset_version for result in results] == ["v1", "v2"]
    assert sorted(find_training_dataset(run).version for run in list_stored_runs()) == ["v1", "v2"]


def test_a_custom_dataset_is_found_by_the_names_that_its_runs_record(mlflow_store, tmp_path):
    write_class_directories(tmp_path / "images", {"a": 10, "b": 10})
    result = create_scored_run("tool", tmp_path / "images", 0, 0.5, DatasetOptions(folds=3))
    for name in ("images", "images-folds3", "images-sample8", "images-folds3-sample8"):
        assert lookup_dataset(name).name == name
    assert lookup_dataset(f"images-folds3@{result.dataset_version}").version == result.dataset_version


def test_a_directory_named_like_a_sample_is_a_custom_dataset():
    write_class_directories(Path("bins-sample9"), {"a": 10, "b": 10})
    assert lookup_dataset("bins-sample9").manifest.class_names == ("a", "b")


def test_the_evaluate_command_quotes_paths_and_omits_defaults():
    assert format_evaluate_command("--model m", []) == "wastebench evaluate --model m"
    assert (
        format_evaluate_command("--model m", ["a b", "c"], DatasetOptions(folds=3), split="val", seeds=2, sample=9)
        == "wastebench evaluate --model m --dataset 'a b' --dataset c --folds 3 --sample 9 --split val --seeds 2"
    )


def test_a_run_finds_its_images_although_the_readers_now_reject_their_directory(mlflow_store, tmp_path):
    files = write_class_directories(tmp_path / "images", {"paper": 8, "bag": 8})
    create_scored_run("tool", tmp_path / "images")
    write_class_directories(tmp_path / "images", {"paper bag": 8}, start=100)
    with pytest.raises(WastebenchError, match="paper bag"):
        resolve_dataset(tmp_path / "images")

    (run,) = list_stored_runs()
    dataset = find_training_dataset(run)
    assert {dataset.store.read(row.sha256) for row in dataset.manifest.rows} == {file.read_bytes() for file in files}
    files[0].unlink()
    assert find_training_dataset(run) is None
