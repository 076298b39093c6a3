import shutil

import pytest

from tests.helpers import make_noise_image, write_class_directories
from wastebench import WastebenchError
from wastebench.ingest.resolver import resolve_dataset


def test_a_saved_hugging_face_dataset_and_one_on_the_hub(tmp_path, monkeypatch):
    import datasets

    features = datasets.Features(photo=datasets.Image(), kind=datasets.ClassLabel(names=["can", "box"]))
    saved = datasets.DatasetDict(
        {
            name: datasets.Dataset.from_dict(
                {"photo": [*map(make_noise_image, seeds)], "kind": [index % 2 for index in seeds]}, features
            )
            for name, seeds in (("train", range(12)), ("test", range(11, 15)))
        }
    )
    saved.save_to_disk(tmp_path / "saved")
    dataset = resolve_dataset(tmp_path / "saved")
    assert (len(dataset.manifest.rows), len(dataset.get_split("test")), dataset.manifest.class_names) == (
        15,
        4,
        ("box", "can"),
    )
    assert dataset.get_images(dataset.get_shuffled_rows("test")).arrays(8).shape == (4, 8, 8, 3)
    monkeypatch.setattr(datasets, "load_dataset", {"owner/waste": datasets.load_from_disk(tmp_path / "saved")}.get)
    assert resolve_dataset("hf://owner/waste").manifest == dataset.manifest


def test_a_hub_config_and_hidden_test_labels(monkeypatch, capsys):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["can", "box"]))
    subsets = {"train": (range(12), [0, 1] * 6), "test": (range(12, 15), [-1] * 3)}

    def load_dataset(name, config=None):
        if (name, config) != ("owner/waste", "full"):
            raise ValueError("Config name is missing. Please pick one among: ['full']\nExample of usage: code")
        return datasets.DatasetDict(
            (split, datasets.Dataset.from_dict({"image": [*map(make_noise_image, seeds)], "label": labels}, features))
            for split, (seeds, labels) in subsets.items()
        )

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    dataset = resolve_dataset("hf://owner/waste/full")
    assert (dataset.name, len(dataset.manifest.rows), dataset.manifest.test_sets) == ("waste-full", 12, ["test"])
    assert "left out 3 images with no label" in capsys.readouterr().err
    assert resolve_dataset("hf://owner/waste:full").manifest == dataset.manifest
    with pytest.raises(WastebenchError, match=r"\['full'\] Name a config as hf://OWNER/NAME/CONFIG"):
        resolve_dataset("hf://owner/waste")


def test_zipped_images(tmp_path, monkeypatch):
    import datasets

    write_class_directories(tmp_path / "images", {"can": 6, "box": 6})
    shutil.make_archive(tmp_path / "owner/waste/train", "zip", tmp_path / "images")
    monkeypatch.chdir(tmp_path)  # `datasets` prefers a local directory to the Hub
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    expected = {(row.sha256, row.label) for row in resolve_dataset(tmp_path / "images").manifest.rows}
    assert {(row.sha256, row.label) for row in resolve_dataset("hf://owner/waste").manifest.rows} == expected


def test_a_test_split_without_a_label_column(monkeypatch, capsys):
    import datasets

    subsets = datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"image": [*map(make_noise_image, range(12))], "label": ["can", "box"] * 6}),
        test=datasets.Dataset.from_dict({"image": [make_noise_image(99)]}),
    )
    monkeypatch.setattr(datasets, "load_dataset", {"owner/waste": subsets}.get)
    manifest = resolve_dataset("hf://owner/waste").manifest
    assert (len(manifest.rows), manifest.test_sets) == (12, ["test"])
    assert "left out 1 image with no label" in capsys.readouterr().err
