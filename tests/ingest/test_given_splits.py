from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from tests.helpers import encode_image, make_noise_image, write_class_directories, write_file
from wastebench.datasets.options import DatasetOptions
from wastebench.execution.planning import plan_jobs
from wastebench.ingest.resolver import resolve_dataset, resolve_given_splits, resolve_given_test_sets


@pytest.fixture
def files():
    counts = {"train/glass": 8, "train/metal": 8, "valid/glass": 2, "valid/metal": 2}
    return write_class_directories(Path("photos"), counts)


@pytest.mark.parametrize("source", ["./photos", "labels.csv"])
def test_train_and_val_are_kept_and_val_is_scored(files, source, capsys):
    rows = "".join(f"{file},{file.parts[2]},{file.parts[1]}\n" for file in files)
    write_file(Path("labels.csv"), f"path,label,split\n{rows}".encode())
    (job,), _ = plan_jobs(["majority"], [source], ["none"], {}, 1, "test")
    assert (job.dataset.manifest.sizes, job.split) == ({"train": 16, "val": 4}, "val")
    assert "has no test set" in capsys.readouterr().err


def test_test_share_takes_a_test_set_from_train(files):
    sizes = resolve_dataset("./photos", DatasetOptions(test_share=0.2)).manifest.sizes
    assert (sizes["train"] + sizes["test"], sizes["val"]) == (16, 4)


def test_given_splits_alone_hold_out_nothing_else(files):
    assert resolve_dataset("photos/train").manifest.sizes.keys() == {"train", "val", "test"}
    assert resolve_given_splits("photos/train").manifest.sizes == {"train": 16}
    Path("photos/valid").rename("photos/test")
    assert resolve_given_splits("./photos").manifest.sizes == {"train": 16, "test": 4}


def test_a_burst_that_spans_train_and_val_becomes_one_group():
    for index, (label, hour, split) in enumerate(product(("glass", "metal"), (1, 3, 5), ("train", "val", "test"))):
        exif, day = Image.Exif(), 1 + (label == "metal") + 2 * (split == "test")
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"2026:01:0{day} 0{hour}:00:{index:02}"
        content = encode_image(make_noise_image(index), "JPEG", exif=exif)
        write_file(Path("photos", split, label, f"{index}.jpg"), content)
    given, merged = (resolve("./photos").manifest for resolve in (resolve_given_splits, resolve_given_test_sets))
    assert len({row.group for row in given.rows if row.split != "test"}) == 12
    assert Counter(Counter(row.group for row in merged.splits["train"]).values()) == {2: 6}
    assert merged.splits["test"] == given.splits["test"]
