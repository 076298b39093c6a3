"""Writes the same twelve images in any layout. Every layout must give the same labels and test set."""

from collections import Counter

from tests.helpers import encode_image, make_noise_image, write_file
from wastebench.utils.files import hash_bytes

CLASSES = ("glass", "metal")
IMAGES = [encode_image(make_noise_image(index)) for index in range(12)]
LABELS = {hash_bytes(data): CLASSES[index % 2] for index, data in enumerate(IMAGES)}
TEST_HASHES = {hash_bytes(data) for data in IMAGES[8:]}


def write_layout(root, path, names=("train", "test"), tables=None):
    """Write the twelve images under `root`. `path` and the file names, headers and rows of `tables` are templates."""
    texts = {}
    for index, data in enumerate(IMAGES):
        fields = {
            "n": index,
            "c": CLASSES[index % 2],
            "k": index % 2,
            "s": names[index >= 8],
            "t": int(index >= 8),
            "third": index % 3,
        }
        fields |= {"hot": ("1, 0", "0, 1")[index % 2], "g": index % 2 == 0}
        write_file(root / f"{path.format(**fields)}.png", data)
        for name, (header, row) in (tables or {}).items():
            texts.setdefault(name.format(**fields), [header]).append(row.format(**fields))
    for name, lines in texts.items():
        write_file(root / name, "\n".join(lines).encode())
    return root


def assert_labels_and_split(dataset, is_split=True):
    assert {row.sha256: row.label for row in dataset.manifest.rows} == LABELS
    assert ({row.sha256 for row in dataset.get_split("test")} == TEST_HASHES) == is_split


def count_rows(dataset):
    return Counter((row.split, row.label) for row in dataset.manifest.rows)


def get_splits(dataset):
    return {row.id: row.split for row in dataset.manifest.rows}
