import pytest
from PIL import ImageOps

from tests.helpers import encode_image, make_noise_image, write_class_directories, write_file
from tests.helpers.dataset_layouts import count_rows, get_splits
from wastebench import WastebenchError
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.resolver import resolve_dataset


def test_class_directories_get_a_stable_stratified_split_that_keeps_duplicates_together(tmp_path):
    for root in (tmp_path / "a", tmp_path / "elsewhere"):
        write_class_directories(root, {"стекло": 25, "train": 25})
        for index in range(25):
            write_file(root / f"стекло/photo of a train {index}.JPG", ImageOps.mirror(make_noise_image(index)))
        for ignored_file in (
            ".hidden.png",
            "train/._0.png",
            "train/notes.txt",
            "__MACOSX/train/0.png",
            "train/Thumbs.db",
        ):
            write_file(root / ignored_file, b"metadata")
    dataset = resolve_dataset(tmp_path / "a")
    assert dataset.manifest == resolve_dataset(tmp_path / "elsewhere").manifest
    class_counts = count_rows(dataset)
    assert all(
        4 <= class_counts["test", label] <= 6 and 2 <= class_counts["val", label] <= 4 for label in ("train", "стекло")
    )
    assert class_counts["train", "стекло"] == 2 * (25 - class_counts["test", "стекло"] - class_counts["val", "стекло"])
    split_by_id = get_splits(dataset)
    for index in range(25):
        pair = [split_by_id.get(f"стекло/{name}") for name in (f"{index}.png", f"photo of a train {index}.JPG")]
        assert pair == ["train", "train"] or set(pair) in ({None, "val"}, {None, "test"})
    assert 7 <= count_rows(resolve_dataset(tmp_path / "a", DatasetOptions(test_share=0.4)))["test", "train"] <= 13


def test_given_splits_are_kept_without_training_duplicates_of_test_images(tmp_path, capsys):
    root = tmp_path / "d" / "wrapper"
    write_class_directories(
        root, {"TEST/Glass": 2, "TEST/metal": 2, "Train/glass": 4, "Train/metal": 4, "Valid/glass": 1}
    )
    write_file(root / "Train/glass/exact.png", make_noise_image(0))
    write_file(root / "Train/metal/near.jpg", encode_image(make_noise_image(2).resize((80, 60)), "JPEG"))
    assert count_rows(resolve_dataset(tmp_path / "d")) == {
        ("train", "glass"): 4,
        ("train", "metal"): 4,
        ("val", "glass"): 1,
        ("test", "glass"): 2,
        ("test", "metal"): 2,
    }
    assert "removed 2 train images" in capsys.readouterr().err


def test_corrupt_images_are_listed_and_change_the_version(tmp_path, capsys):
    files = write_class_directories(tmp_path / "d", {"a": 5, "b": 5})
    before = resolve_dataset(tmp_path / "d")
    write_file(files[0], files[0].read_bytes()[:200])
    with pytest.raises(WastebenchError, match=r"a/0.png: it is (corrupt|damaged)"):
        resolve_dataset(tmp_path / "d")
    after = resolve_dataset(tmp_path / "d", DatasetOptions(skip_unreadable=True))
    assert "a/0.png" in capsys.readouterr().err
    assert (len(after.manifest.rows), after.version != before.version) == (9, True)


def test_rejects_too_few_classes_and_a_class_too_small_to_split(tmp_path):
    write_class_directories(tmp_path / "d", {"a": 5})
    with pytest.raises(WastebenchError, match="has 1 class"):
        resolve_dataset(tmp_path / "d")
    write_class_directories(tmp_path / "d", {"b": 2}, start=10)
    with pytest.raises(WastebenchError, match=r"'b' \(2 images\)"):
        resolve_dataset(tmp_path / "d")
    write_file(tmp_path / "d/b/copy.png", make_noise_image(10))
    with pytest.raises(WastebenchError, match=r"'b' \(2 groups\)"):
        resolve_dataset(tmp_path / "d")


@pytest.mark.parametrize("quality", [lambda index: 90, lambda index: 55 + index], ids=["exact", "near"])
def test_forty_duplicates_count_once(quality, tmp_path):
    write_class_directories(tmp_path / "d", {"a": 20, "b": 20})
    test_ids = {row.id for row in resolve_dataset(tmp_path / "d").get_split("test")}
    seed = int(min(test_ids).removeprefix("a/").removesuffix(".png"))
    for index in range(40):
        write_file(
            tmp_path / f"d/a/copy {index}.jpg", encode_image(make_noise_image(seed), "JPEG", quality=quality(index))
        )
    dataset = resolve_dataset(tmp_path / "d")
    assert 3 <= count_rows(dataset)["test", "a"] <= 5
    assert sum("copy" in row.id for split in ("val", "test") for row in dataset.get_split(split)) <= 1
