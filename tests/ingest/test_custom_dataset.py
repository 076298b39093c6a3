import shutil

from tests.helpers import encode_image, make_noise_image, write_class_directories, write_file
from wastebench.auditing.training_overlap import IndexedImages, OverlapFinder
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.custom_dataset import has_source_changed
from wastebench.ingest.resolver import resolve_as_test_set, resolve_dataset


def test_an_edit_is_detected_and_the_note_counts_retained_test_images(tmp_path, capsys):
    files = write_class_directories(tmp_path / "d", {"a": 30, "b": 30})
    before = resolve_dataset(tmp_path / "d")
    assert not has_source_changed(before.origin)
    files[0].rename(tmp_path / "d/b/relabelled.png")
    assert has_source_changed(before.origin)
    old, new = (
        {row.sha256 for row in dataset.get_split("test")} for dataset in (before, resolve_dataset(tmp_path / "d"))
    )
    assert len(old & new) >= len(old) - 1
    assert f"{len(old & new)} of the earlier {len(old)} test images are still" in capsys.readouterr().err


def test_a_stored_manifest_keeps_its_split_as_a_table(tmp_path):
    write_class_directories(tmp_path / "d", {"a": 12, "b": 12})
    old = resolve_dataset(tmp_path / "d", DatasetOptions(test_share=0.5))
    shutil.copy(old.store.file.with_name("manifest.csv"), tmp_path / "d")
    assert (
        resolve_dataset(tmp_path / "d/manifest.csv").manifest
        == resolve_dataset(tmp_path / "d").manifest
        == old.manifest
    )


def test_finds_duplicates_between_two_datasets(tmp_path):
    write_class_directories(tmp_path / "reference", {"a": 5, "b": 5})
    reference = resolve_dataset(tmp_path / "reference")
    write_file(tmp_path / "query/a/near.jpg", encode_image(make_noise_image(1).resize((80, 60)), "JPEG"))
    write_file(tmp_path / "query/a/exact.png", make_noise_image(2))
    write_file(tmp_path / "query/a/new.png", make_noise_image(99))
    query = resolve_as_test_set(tmp_path / "query")
    assert (query.manifest.sizes, resolve_as_test_set("demo").manifest.sizes) == ({"test": 3}, {"test": 280})

    def find_duplicates(rows):
        images = [
            IndexedImages.collect(dataset_rows, dataset.store.file.parent, lambda: None, is_custom=True)
            for dataset, dataset_rows in ((query, query.manifest.rows), (reference, rows))
        ]
        overlaps = OverlapFinder(*images, is_same_dataset=False, use_groups=False).overlaps
        return {name: overlap.training_id for name, overlap in overlaps.items()}

    assert find_duplicates(reference.manifest.rows) == {"a/exact.png": "a/2.png", "a/near.jpg": "a/1.png"}
    assert find_duplicates(reference.manifest.rows[:2]) == {"a/near.jpg": "a/1.png"}


def test_the_summary_is_at_most_24_lines(tmp_path, capsys):
    write_class_directories(tmp_path / "d", {f"class {index}": 3 for index in range(40)})
    for index in range(200):
        write_file(tmp_path / f"d/class 0/broken {index}.jpg", b"")
        write_file(tmp_path / f"d/stray {index}.jpg", b"")
    resolve_dataset(tmp_path / "d", DatasetOptions(skip_unreadable=True))
    lines = capsys.readouterr().err.splitlines()
    assert sum(1 + len(line) // 120 for line in lines) <= 24
