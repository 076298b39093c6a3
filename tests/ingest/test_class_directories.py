import pytest

from tests.helpers import make_noise_image, write_file
from tests.helpers.dataset_layouts import assert_labels_and_split, write_layout
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.resolver import resolve_dataset


@pytest.mark.parametrize(
    "path",
    [
        "{s}/{c}/{n}",
        "{c}/{s}/{n}",
        "x/{s}/{s}/{c}/{n}",
        "{s}/images/{c}/{n}",
        "x/{c}/{s}/v{third}/{n}",
        "site{third}/{s}/{c}/{n}",
    ],
)
@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("train", "eval"), ("WasteTrain", "waste-test"), ("Train Data", "holdout")]
)
def test_split_directories(path, names, tmp_path):
    assert_labels_and_split(resolve_dataset(write_layout(tmp_path / "d", path, names)))


@pytest.mark.parametrize(
    "path", ["{c}/{n}", "a/b/{c}/{n}", "x/train/{c}/{n}", "{c}/video{n}/{n}", "day{third}/{c}/{n}", "{c}/images/{n}"]
)
def test_class_directories_beside_unlabelled_images(path, tmp_path):
    root = write_layout(tmp_path / "d", path)
    write_file(root / "logo.png", make_noise_image(50))
    assert_labels_and_split(resolve_dataset(root), is_split=False)


@pytest.mark.parametrize("unlabelled", ["test", "test/unknown", "test/test"])
def test_a_test_directory_without_classes_is_excluded(unlabelled, tmp_path, capsys):
    write_file(write_layout(tmp_path / "d", "train/{c}/{n}") / unlabelled / "1.png", make_noise_image(50))
    assert_labels_and_split(resolve_dataset(tmp_path / "d"), is_split=False)
    assert "left out 1 image with no label" in capsys.readouterr().err


def test_class_directories_beside_a_test_directory_and_a_duplicated_tree(tmp_path):
    assert_labels_and_split(resolve_dataset(write_layout(tmp_path / "a", "{s}/{c}/{n}", (".", "test"))))
    write_layout(tmp_path / "b", "D/{s}/{c}/{n}")
    assert_labels_and_split(resolve_dataset(write_layout(tmp_path / "b", "d/D/{s}/{c}/{n}")))


def test_a_test_only_dataset_is_not_split_again(tmp_path, capsys):
    assert resolve_dataset(write_layout(tmp_path / "d", "test/{c}/{n}")).manifest.sizes == {"test": 12}
    assert "nothing can be trained" in capsys.readouterr().err
    assert_labels_and_split(resolve_dataset(tmp_path / "d/test"), is_split=False)


def test_group_by_selects_the_class_level(tmp_path):
    root = write_layout(tmp_path / "d", "{s}{third}/{c}/{n}", ("lab", "lab"))
    assert_labels_and_split(resolve_dataset(root, DatasetOptions(group_by="top-folder")), is_split=False)
    assert resolve_dataset(root, DatasetOptions(group_by="auto")).manifest.class_names == ("lab0", "lab1", "lab2")
