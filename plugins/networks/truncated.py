"""A classifier on the first layers of MobileNetV2, for `tiny-mobilenet` and the distilled students."""

from pathlib import Path

import keras
from keras import layers

from ..backbones.builtin import MOBILENET_V2
from ..backbones.keras.adapter import normalise_pixels
from ..backbones.keras.architectures import build_mobilenet_v2


def build_truncated_backbone(weights: Path | None, size: int, output_layer: str) -> keras.Model:
    mobilenet = build_mobilenet_v2(weights, size)
    return keras.Model(mobilenet.inputs[0], mobilenet.get_layer(output_layer).output)


def build_classifier(backbone: keras.Model, head: layers.Dense) -> keras.Model:
    """Returns a network from pixels in [0, 255] to the output of `head`, which receives the pooled features."""
    pixels = keras.Input(backbone.input_shape[1:])
    feature_maps = backbone(normalise_pixels(MOBILENET_V2.normalisation, pixels))
    features = layers.BatchNormalization(momentum=0.9)(layers.GlobalAveragePooling2D()(feature_maps))
    return keras.Model(pixels, head(features))
