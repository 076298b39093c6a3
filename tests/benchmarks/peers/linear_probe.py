"""Frozen features, as a user of each library would get them.

linear_probe.py extract LIBRARY BACKBONE TREE: warms up on TREE/train, then times TREE/val.
linear_probe.py probe LIBRARY BACKBONE TREE: fits on TREE/train, and scores TREE/val and TREE/test.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

STARTED = time.perf_counter()
IMAGE_SIZE = 224
CHECKPOINTS = {
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv2": "timm/mobilenetv2_100.ra_in1k",
    "dinov2": "facebook/dinov2-small",
    "siglip2": "google/siglip2-base-patch16-224",
}


def create_keras_extractor(name, calibration):
    import keras
    import numpy as np
    import tensorflow as tf

    from wastebench_plugins.backbones.builtin import BACKBONES
    from wastebench_plugins.backbones.checkpoints import locate_weights
    from wastebench_plugins.backbones.keras.adapter import build_network

    network = build_network(
        BACKBONES[name], locate_weights(BACKBONES[name]), IMAGE_SIZE
    )  # plain Keras, with the same weights

    def extract(directory):
        images = keras.utils.image_dataset_from_directory(
            directory, image_size=(IMAGE_SIZE, IMAGE_SIZE), shuffle=False, verbose=False
        )
        labels = np.array([Path(file).parent.name for file in images.file_paths])
        return network.predict(images.prefetch(tf.data.AUTOTUNE), verbose=0), labels

    return extract


def create_torch_extractor(name, calibration, channels_last):
    import numpy as np
    import torch
    from torchvision import datasets, transforms

    checkpoint = CHECKPOINTS.get(name, name)
    if checkpoint.startswith("timm/"):
        import timm

        network = timm.create_model(checkpoint.removeprefix("timm/"), pretrained=True, num_classes=0)
    else:
        import transformers

        network = transformers.AutoModel.from_pretrained(checkpoint)
        network = getattr(network, "vision_model", network)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = network.eval().to(memory_format=layout)
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    prepare = transforms.Compose([transforms.Resize((IMAGE_SIZE, IMAGE_SIZE)), transforms.ToTensor(), normalise])

    @torch.inference_mode()
    def extract(directory):
        images = datasets.ImageFolder(directory, prepare)
        # No loader processes: beside torch's own threads, they would crowd the cores.
        batches = torch.utils.data.DataLoader(images, 8 if channels_last else 32)
        outputs = (network(pixels.to(memory_format=layout)) for pixels, _ in batches)
        features = torch.cat([getattr(output, "pooler_output", output) for output in outputs])
        return features.numpy(), np.array(images.classes)[images.targets]

    return extract


def create_wastebench_extractor(name, calibration, precision):
    import wastebench
    from tests.helpers import create_cache
    from wastebench_plugins.backbones.checkpoints import locate_weights
    from wastebench_plugins.backbones.extractor import Extractor

    backbone = wastebench.find_backbone(name)
    extractor = Extractor.from_pretrained(backbone, locate_weights(backbone), name, None, create_cache())
    extractor = extractor.to_precision(precision, wastebench.open_images(calibration))
    return lambda directory: (extractor(wastebench.open_images(directory)), None)


LIBRARIES = {
    **{
        f"wastebench-{precision}": partial(create_wastebench_extractor, precision=precision)
        for precision in ("fp32", "bf16", "int8")
    },
    "keras": create_keras_extractor,
    "torch": partial(create_torch_extractor, channels_last=False),
    "torch-channels-last": partial(create_torch_extractor, channels_last=True),
}


def time_extraction(extract, tree):
    extract(tree / "train")
    ready = time.perf_counter()
    count = len(extract(tree / "val")[0])
    return {"setup": ready - STARTED, "rate": count / (time.perf_counter() - ready)}


def probe(extract, tree):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*extract(tree / "train"))
    return {split: head.score(*extract(tree / split)) for split in ("val", "test")}


if __name__ == "__main__":
    work, library, backbone, tree = sys.argv[1:]
    extract = LIBRARIES[library](backbone, Path(tree, "train"))
    print(json.dumps({"extract": time_extraction, "probe": probe}[work](extract, Path(tree))))
