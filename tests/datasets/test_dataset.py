import numpy as np

import wastebench
from wastebench.datasets.manifest import Manifest
from wastebench.images.decoding import decode_image
from wastebench.ingest.resolver import resolve_dataset


def test_load_dataset_returns_a_dataset_dict_with_the_decoded_pixels(synthetic_compostnet, tmp_path):
    import datasets

    loaded = wastebench.load_dataset(synthetic_compostnet)
    assert isinstance(loaded, datasets.DatasetDict)
    assert {name: len(split) for name, split in loaded.items()} == {"train": 48, "val": 20, "test": 120, "littered": 20}
    example = loaded["littered"][17]
    assert loaded["littered"].features["label"].int2str(example["label"]) == example["id"].split("/")[1]
    assert np.array_equal(example["image"], decode_image((tmp_path / "drawn" / example["id"]).read_bytes()))


def test_boxes_crop_the_image_and_change_its_key():
    demo = resolve_dataset("demo")
    row = demo.manifest.rows[0]
    crops = [row._replace(id=f"{row.id}#{index}", box=box) for index, box in enumerate(["0 0 20 30", "8 4 64 64"])]
    manifest = Manifest.from_rows([row, *crops])
    images = demo.get_images(manifest.rows)
    full, small, large = images
    assert np.array_equal(small, full[:30, :20])
    assert np.array_equal(large, full[4:, 8:])
    assert len(set(images.keys)) == 3
    loaded = demo.derive("crops", manifest).to_hugging_face()[row.split]
    assert [example["image"].size for example in loaded] == [(64, 64), (20, 30), (56, 60)]
