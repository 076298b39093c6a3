"""Fine-tunes a backbone with a dense head, once for all the heads that then use its features."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..backbones.extractor import CacheLocation, Extractor, get_backbone_version
from ..backbones.gpu_loaders import create_keras_loader, get_graph_loaders
from ..graphs.head import HeadWeights, load_head_weights
from ..versions import FINE_TUNING
from .settings import TransferSettings

if TYPE_CHECKING:
    from wastebench import Images, LabelledImages, Run, TrainingImages

CURVES_FILE = "curves.json"
HEAD_FILE = "head.npz"
KERAS_WEIGHTS_FILE = "backbone.weights.h5"


def finetune_backbone(
    model: TransferSettings, settings: list[object], train: TrainingImages, val: LabelledImages, run: Run
) -> tuple[Extractor, HeadWeights]:
    """Returns the fine-tuned backbone and the dense head's weights. `settings` is part of the cache key."""
    data = [(images.keys, images.labels.tolist()) for images in (train, val)]
    key: list[object] = [f"{model.backbone} fine-tuning", settings, data]
    code = FINE_TUNING | get_backbone_version(model.backbones[0])
    location = CacheLocation(run.cache, f"fine-tuned {model.backbone} features", key, code)
    directory = run.cache.folder(key, lambda directory: _finetune(model, train, val, run, directory), code)
    if not run.epochs:  # a cache hit: replay the learning curves into this run
        for epoch, metrics in json.loads((directory / CURVES_FILE).read_text()):
            run.log_epoch(epoch, **metrics)

    def build_network() -> Any:
        network = _build_pretrained_network(model)
        network.load_weights(directory / KERAS_WEIGHTS_FILE)
        return network

    loaders = {"tensorflow": create_keras_loader(build_network)} | get_graph_loaders()
    return Extractor(directory, location, loaders), load_head_weights(directory / HEAD_FILE)


def _build_pretrained_network(model: TransferSettings) -> Any:
    from ..backbones.keras.adapter import build_network

    return build_network(model.backbones[0], model.weight_directories[0], model.size or model.backbones[0].size)


def _finetune(model: TransferSettings, train: TrainingImages, val: LabelledImages, run: Run, directory: Path) -> None:
    import keras

    from ..backbones.conversion import save_keras_backbone
    from ..backbones.keras.adapter import freeze_first_blocks
    from ..training.loop import Schedule, reset_random_state, train_on_images
    from ..training.perceptron import build_dense_head, get_dense_weights

    pretrained_head = None
    if model.scheme == "staged":
        pretrained_head = train_dense_head(model, model.load_extractors(run)[0], train, val, run)
    reset_random_state(model.seed)
    backbone, network = model.backbones[0], _build_pretrained_network(model)
    if model.freeze_blocks:
        freeze_first_blocks(network, backbone, model.freeze_blocks)
    head = build_dense_head(network.output_shape[1], model.units, model.batch_norm, len(run.class_names))
    completed_epochs = 0
    if pretrained_head:
        head.set_weights(pretrained_head.get_weights())
        completed_epochs = model.head_epochs
    schedule = Schedule(
        model.epochs - completed_epochs,
        model.batch_size,
        model.learning_rates[1],
        keep=model.keep,
        first_epoch=completed_epochs + 1,
    )
    classifier = keras.Model(network.input, head(network.output))
    train_on_images(classifier, train.resized(backbone.resizing), val.resized(backbone.resizing), schedule, run)
    save_keras_backbone(backbone, network, directory)
    network.save_weights(directory / KERAS_WEIGHTS_FILE)
    np.savez(directory / HEAD_FILE, allow_pickle=False, **get_dense_weights(head))
    (directory / CURVES_FILE).write_text(json.dumps(run.epochs))


def train_dense_head(
    model: TransferSettings,
    extract_features: Callable[[Images], np.ndarray],
    train: TrainingImages,
    val: LabelledImages,
    run: Run,
) -> Any:
    """Trains the dense head on cached features, so the backbone runs once per augmented copy, not once per epoch."""
    from ..training.loop import Schedule, reset_random_state
    from ..training.perceptron import build_dense_head, train_on_features

    features, validation = extract_features(train.views(model.views)), (extract_features(val), val.labels)
    reset_random_state(model.seed)
    head = build_dense_head(features.shape[1], model.units, model.batch_norm, len(run.class_names))
    schedule = Schedule(model.head_epochs, model.batch_size, model.learning_rates[0], keep=model.keep)
    train_on_features(head, (features, train.labels), validation, schedule, model.seed, run)
    return head
