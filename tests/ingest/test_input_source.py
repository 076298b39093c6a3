import shutil
import tarfile
import zipfile

import pytest

from tests.helpers import make_noise_image, write_file
from tests.helpers.dataset_layouts import (
    assert_labels_and_split,
    write_layout,
)
from wastebench import WastebenchError
from wastebench.ingest.resolver import resolve_dataset


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_is_read_and_leaves_nothing_unpacked(kind, tmp_path, data_directory):
    root = write_layout(
        tmp_path / "d", "{s}/{n}", tables={"{s}/_classes.csv": ("filename, glass, metal", "{n}.png, {hot}")}
    )
    dataset = resolve_dataset(shutil.make_archive(tmp_path / "waste", kind, tmp_path, "d"))
    shutil.rmtree(root)
    assert_labels_and_split(dataset)
    assert (dataset.name, len(dataset.get_images(dataset.get_shuffled_rows("test")).arrays(8))) == ("waste", 4)
    assert not list(data_directory.glob("cache/*"))


def test_symlinks_in_an_archive_are_skipped(tmp_path):
    with tarfile.open(tmp_path / "link.tar", "w") as tar:
        tar.add(write_layout(tmp_path / "d", "{s}/{c}/{n}"), "d")
        link = tarfile.TarInfo("d/train/glass/link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(write_file(tmp_path / "outside.png", make_noise_image(70)))
        tar.addfile(link)
    assert_labels_and_split(resolve_dataset(tmp_path / "link.tar"))


@pytest.mark.parametrize(
    ("name", "size", "message"), [("../up.png", 1, "a path outside it"), ("big.png", 101 * 10**6, "limit of 100.0 MB")]
)
def test_an_unsafe_archive_is_rejected_and_cleaned_up(name, size, message, tmp_path, data_directory):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(WastebenchError, match=message):
        resolve_dataset(tmp_path / "bad.zip")
    assert not list(data_directory.glob("cache/*"))
