"""The built-in backbones' architectures in Keras. Without `weights`, the caller loads the weights itself."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import applications, layers
from safetensors.numpy import load_file

from wastebench import WastebenchError

from ..checkpoints import Tensors
from ..onnx.architectures import LinearWeights, get_pooling_projections, read_siglip_head_count
from ..tensor_operations import resize_position_embeddings

CONVOLUTIONS = (layers.Conv2D, layers.DepthwiseConv2D)
WIDE, TALL = (1, 7), (7, 1)  # Inception's factorised kernels

Step = Callable[[Any], Any]


def load_timm_weights(network: keras.Model, directory: Path, order: Sequence[str]) -> None:
    """Loads a timm checkpoint. `order` lists tensor name prefixes in execution order; other names sort numerically."""
    tensors = load_file(directory / "model.safetensors")

    def get_rank(part: str) -> int:
        prefixes = [prefix for prefix in order if part.startswith(prefix)]
        return order.index(max(prefixes, key=len)) if prefixes else len(order)

    def get_sort_key(name: str) -> list[tuple[int, str]]:
        # MobileNet's first block has no expansion, so its `conv_pw` runs where the others' `conv_pwl` does.
        name = name.replace("blocks.0.0.conv_pw", "blocks.0.0.conv_pwl")
        return [(get_rank(part), re.sub(r"\d+", lambda digits: digits[0].zfill(3), part)) for part in name.split(".")]

    def list_layer_names(suffix: str, dimensions: int) -> list[str]:
        names = (name for name, tensor in tensors.items() if name.endswith(suffix) and tensor.ndim == dimensions)
        return sorted((name.removesuffix(suffix) for name in names), key=get_sort_key)

    ordered_layers = _list_layers_depth_first(network)
    convolutions = [layer for layer in ordered_layers if isinstance(layer, CONVOLUTIONS)]
    norms = [layer for layer in ordered_layers if isinstance(layer, layers.BatchNormalization)]
    try:
        for layer, name in zip(convolutions, list_layer_names(".weight", 4), strict=True):
            axes = (2, 3, 0, 1) if isinstance(layer, layers.DepthwiseConv2D) else (2, 3, 1, 0)
            bias = [tensors[f"{name}.bias"]] if layer.use_bias else []
            layer.set_weights([tensors[f"{name}.weight"].transpose(axes), *bias])
        for layer, name in zip(norms, list_layer_names(".running_mean", 1), strict=True):
            layer.set_weights([tensors[f"{name}.{part}"] for part in ("weight", "bias", "running_mean", "running_var")])
    except (KeyError, ValueError) as error:
        raise WastebenchError(f"{directory} does not hold timm's weights for {network.name}: {error}") from error


def _list_layers_depth_first(network: keras.Model) -> list[keras.Layer]:
    """Returns the layers one branch after another, unlike `network.layers`, which interleaves branches."""
    producer = {id(layer.output): layer for layer in network.layers}
    visited: dict[str, keras.Layer] = {}
    stack = [producer[id(network.outputs[0])]]
    while stack:
        inputs = [] if isinstance(stack[-1], layers.InputLayer) else keras.tree.flatten(stack[-1].input)
        unvisited = [producer[id(tensor)] for tensor in inputs if producer[id(tensor)].name not in visited]
        if unvisited:
            stack.append(unvisited[0])
        else:
            visited[stack[-1].name] = stack[-1]
            stack.pop()
    return list(visited.values())


def _chain(*steps: Step) -> Step:
    def apply(x: Any) -> Any:
        for step in steps:
            x = step(x)
        return x

    return apply


def _branch(*branches: Step, name: str | None = None) -> Step:
    return lambda x: layers.Concatenate(name=name)([branch(x) for branch in branches])


def _convolve(filters: int, kernel: int | tuple[int, int] = 1, padding: str = "same", strides: int = 1) -> Step:
    return lambda x: layers.ReLU()(
        layers.BatchNormalization(momentum=0.9)(layers.Conv2D(filters, kernel, strides, padding, use_bias=False)(x))
    )


def _downsample(filters: int) -> Step:
    return _convolve(filters, 3, "valid", 2)


def _max_pool(x: Any) -> Any:
    return layers.MaxPooling2D(3, 2)(x)


def _pool_and_convolve(filters: int) -> Step:
    return _chain(lambda x: layers.AveragePooling2D(3, 1, "same")(x), _convolve(filters))


def _build_inception_v4_graph(size: int) -> keras.Model:
    cross = _branch(_convolve(256, (1, 3)), _convolve(256, (3, 1)))
    stem: list[list[Step]] = [
        [_max_pool, _downsample(96)],
        [
            _chain(_convolve(64), _convolve(96, 3, "valid")),
            _chain(_convolve(64), _convolve(64, WIDE), _convolve(64, TALL), _convolve(96, 3, "valid")),
        ],
        [_downsample(192), _max_pool],
    ]
    block_a = [
        _convolve(96),
        _chain(_convolve(64), _convolve(96, 3)),
        _chain(_convolve(64), _convolve(96, 3), _convolve(96, 3)),
        _pool_and_convolve(96),
    ]
    reduction_a = [_downsample(384), _chain(_convolve(192), _convolve(224, 3), _downsample(256)), _max_pool]
    block_b = [
        _convolve(384),
        _chain(_convolve(192), _convolve(224, WIDE), _convolve(256, TALL)),
        _chain(_convolve(192), _convolve(192, TALL), _convolve(224, WIDE), _convolve(224, TALL), _convolve(256, WIDE)),
        _pool_and_convolve(128),
    ]
    reduction_b = [
        _chain(_convolve(192), _downsample(192)),
        _chain(_convolve(256), _convolve(256, WIDE), _convolve(320, TALL), _downsample(320)),
        _max_pool,
    ]
    block_c = [
        _convolve(256),
        _chain(_convolve(384), cross),
        _chain(_convolve(384), _convolve(448, (3, 1)), _convolve(512, (1, 3)), cross),
        _pool_and_convolve(256),
    ]
    blocks = [*stem, *[block_a] * 4, reduction_a, *[block_b] * 7, reduction_b, *[block_c] * 3]
    network = _chain(
        _downsample(32),
        _convolve(32, 3, "valid"),
        _convolve(64, 3),
        *(_branch(*branches, name=f"mixed{index}") for index, branches in enumerate(blocks)),
    )
    pixels = keras.Input((size, size, 3))
    return keras.Model(pixels, network(pixels), name="inception_v4")


def build_vgg19(weights: Path | None, size: int) -> keras.Model:
    """Without `weights`, Keras downloads its ImageNet weights."""
    source = str(weights / "weights.h5") if weights else "imagenet"
    try:
        return applications.VGG19(include_top=False, weights=source, input_shape=(size, size, 3))
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise WastebenchError(
            f"Can't load VGG19's weights ({error}). Save keras.applications' no-top file as "
            "DIR/weights.h5 and pass --param weights=DIR."
        ) from error


def build_inception_v3(weights: Path | None, size: int) -> keras.Model:
    # timm's average pooling counts the padding.
    network = _build_timm_variant(
        applications.InceptionV3, size, 1e-3, lambda layer: isinstance(layer, layers.AveragePooling2D)
    )
    order = "Conv2d Mixed branch1x1 branch5x5 branch3x3 branch3x3dbl branch7x7 branch7x7dbl branch_pool"
    return _load_weights_if_given(network, weights, order)


def build_inception_resnet_v2(weights: Path | None, size: int) -> keras.Model:
    order = "conv2d_ mixed_5b repeat mixed_6a repeat_1 mixed_7a repeat_2 block8 conv2d_7b branch"
    return _load_weights_if_given(_build_timm_variant(applications.InceptionResNetV2, size, 1e-3), weights, order)


def build_inception_v4(weights: Path | None, size: int) -> keras.Model:
    return _load_weights_if_given(_build_inception_v4_graph(size), weights, "")


def build_densenet121(weights: Path | None, size: int) -> keras.Model:
    """KerasHub's DenseNet pads its stem unlike the checkpoint's, which changes the features."""
    order = "conv0 norm0 denseblock1 transition1 denseblock2 transition2 denseblock3 transition3 denseblock4"
    return _load_weights_if_given(_build_timm_variant(applications.DenseNet121, size, 1e-5), weights, order)


def build_mobilenet_v2(weights: Path | None, size: int) -> keras.Model:
    network = _build_timm_variant(
        applications.MobileNetV2, size, 1e-5, lambda layer: layer.name == "Conv1", zero_padding=1
    )
    return _load_weights_if_given(network, weights, "conv_stem bn1 conv_pw conv_dw conv_pwl blocks conv_head bn2")


def load_keras_hub_preset(weights: Path, size: int) -> Any:
    import keras_hub

    return keras_hub.models.Backbone.from_preset(str(weights), image_shape=(size, size, 3))


def build_dinov2(weights: Path, size: int) -> Any:
    network = load_keras_hub_preset(weights, size)
    embeddings = keras.ops.convert_to_numpy(network.embeddings.position_embeddings)[0]
    # KerasHub's bicubic kernel for position embeddings differs from that of the reference implementation.
    positions = [embeddings[:1], resize_position_embeddings(embeddings[1:], size // network.patch_size)]
    network.embeddings.interpolated_position_embeddings.assign(keras.ops.concatenate(positions)[None])
    return lambda pixels: network({"images": pixels})


def _load_weights_if_given(network: keras.Model, weights: Path | None, order: str) -> keras.Model:
    if weights:
        load_timm_weights(network, weights, order.split())
    return network


def _build_timm_variant(
    application: Any,
    size: int,
    epsilon: float,
    needs_explicit_padding: Callable[[keras.Layer], bool] = lambda layer: False,
    zero_padding: int | None = None,
) -> keras.Model:
    """Returns keras.applications' network with timm's padding and batch normalisation."""

    def clone(layer: keras.Layer) -> keras.Layer:
        config = layer.get_config()
        if isinstance(layer, layers.BatchNormalization):
            config |= {"scale": True, "momentum": 0.9, "epsilon": epsilon}
        elif isinstance(layer, layers.ZeroPadding2D) and zero_padding:
            config["padding"] = zero_padding
        elif needs_explicit_padding(layer):
            config["padding"] = "valid"
        return type(layer).from_config(config)

    def call(layer: keras.Layer, x: Any, **options: Any) -> Any:
        return layer(layers.ZeroPadding2D(1)(x) if needs_explicit_padding(layer) else x, **options)

    original = application(include_top=False, weights=None, input_shape=(size, size, 3))
    return keras.models.clone_model(original, clone_function=clone, call_function=call)


def build_siglip(weights: Path, size: int) -> Any:
    """Returns a network that outputs the tokens and their pooled vector."""
    tensors, prefix = Tensors(weights, "SigLIP"), "vision_model"
    kernel, bias = tensors.get_layer(f"{prefix}.embeddings.patch_embedding")
    blocks, patch_size = tensors.list_blocks(f"{prefix}.encoder.layers"), kernel.shape[-1]
    hidden_size = len(tensors[f"{prefix}.head.mlp.fc1.bias"])
    from keras_hub.models import SigLIPVisionEncoder

    head_count, shape = read_siglip_head_count(weights, "vision"), (size, size, 3)
    encoder = SigLIPVisionEncoder(patch_size, len(bias), len(blocks), head_count, hidden_size, image_shape=shape)
    encoder.embedding.patch_embedding.set_weights([kernel.transpose(2, 3, 1, 0), bias])
    positions = tensors[f"{prefix}.embeddings.position_embedding.weight"]
    encoder.embedding.position_embedding.set_weights([resize_position_embeddings(positions, size // patch_size)])

    def load(layer: keras.Layer, *sources: LinearWeights) -> None:
        arrays = [np.transpose(array) for source in sources for array in source]
        layer.set_weights([array.reshape(weight.shape) for array, weight in zip(arrays, layer.weights, strict=True)])

    def load_mlp(layer: keras.Layer, name: str) -> None:
        load(layer, tensors.get_layer(f"{name}.mlp.fc1"), tensors.get_layer(f"{name}.mlp.fc2"))

    for block, name in zip(encoder.encoder_layers, blocks, strict=True):
        load(block.self_attn, *(tensors.get_layer(f"{name}.self_attn.{part}_proj") for part in ("q", "k", "v", "out")))
        load(block.layer_norm1, tensors.get_layer(f"{name}.layer_norm1"))
        load(block.layer_norm2, tensors.get_layer(f"{name}.layer_norm2"))
        load_mlp(block.mlp, name)
    load(encoder.post_layer_norm, tensors.get_layer(f"{prefix}.post_layernorm"))
    encoder.head.probe.assign(tensors[f"{prefix}.head.probe"])
    load(encoder.head.attention, *get_pooling_projections(tensors))
    load(encoder.head.layer_norm, tensors.get_layer(f"{prefix}.head.layernorm"))
    load_mlp(encoder.head.mlp, f"{prefix}.head")
    return keras.Model(encoder.inputs[0], [encoder.post_layer_norm.output, encoder.output])
