"""Builds MobileNetV2, DINOv2 and SigLIP's image and text encoders as ONNX graphs, directly from their checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wastebench import WastebenchError

from ...graphs.builder import Graph, Value
from ..checkpoints import Tensors, read_config
from ..tensor_operations import resize_position_embeddings

# Per stage: the number of blocks, and the first block's stride.
MOBILENET_STAGES = ((1, 1), (2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1))
MAX_TEXT_TOKENS = 64
SIGLIP_HEAD_COUNT = 12  # the default, if config.json has no value

LinearWeights = tuple[np.ndarray, np.ndarray]  # in torch's layout: weights of (outputs, inputs), and biases


def build_mobilenet_v2(weights: Path, size: int) -> Any:
    graph, tensors = Graph(), Tensors(weights, "timm's MobileNetV2")

    def convolve(x: Value, convolution: str, norm: str, stride: int = 1, linear: bool = False) -> Value:
        kernel = tensors[f"{convolution}.weight"]
        groups = len(kernel) if kernel.shape[1] == 1 else 1
        x = graph.Conv(x, kernel, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4, group=groups)
        statistics = tensors[f"{norm}.running_mean"], tensors[f"{norm}.running_var"]
        x = graph.BatchNormalization(x, *tensors.get_layer(norm), *statistics)
        return x if linear else graph.Clip(x, 0.0, 6.0)

    x = convolve(graph.input("pixels", (1, 3, size, size)), "conv_stem", "bn1", 2)
    x = convolve(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    x = convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2", linear=True)
    for stage, (block_count, stride) in enumerate(MOBILENET_STAGES[1:], 1):
        for index in range(block_count):
            name = f"blocks.{stage}.{index}"
            y = convolve(x, f"{name}.conv_pw", f"{name}.bn1")
            y = convolve(y, f"{name}.conv_dw", f"{name}.bn2", 1 if index else stride)
            y = convolve(y, f"{name}.conv_pwl", f"{name}.bn3", linear=True)
            x = x + y if index else y
    return graph.finish({"maps": (convolve(x, "conv_head", "bn2"), (1, None, None, None))})


@dataclass
class _Encoder:
    graph: Graph
    tensors: Tensors
    head_count: int
    gelu: str  # "none" for the exact one, or "tanh"

    def embed_patches(self, projection: str, size: int) -> tuple[Value, int]:
        """Returns the image's patch tokens, and the number of patches per row."""
        kernel, bias = self.tensors.get_layer(projection)
        if size < (patch_size := kernel.shape[-1]):
            raise WastebenchError(f"--param size must be at least one patch of {patch_size} pixels, not {size}.")
        pixels = self.graph.input("pixels", (1, 3, size, size))
        maps = self.graph.Conv(pixels, kernel, bias, strides=[patch_size, patch_size])
        return self.graph.Transpose(self.graph.Reshape(maps, [0, 0, -1]), perm=[0, 2, 1]), size // patch_size

    def normalise(self, x: Value, name: str) -> Value:
        return self.graph.LayerNormalization(x, *self.tensors.get_layer(name), epsilon=1e-6)

    def attend(self, query_tokens: Value, x: Value, *projections: LinearWeights) -> Value:
        query, key, value, out = projections
        graph, head_size = self.graph, len(query[1]) // self.head_count

        def project_heads(tokens: Value, layer: LinearWeights, order: list[int]) -> Value:
            heads = graph.Reshape(_apply_linear(tokens, layer), [0, 0, self.head_count, head_size])
            return graph.Transpose(heads, perm=order)

        queries = project_heads(query_tokens, _scale_weights(query, head_size**-0.5), [0, 2, 1, 3])
        scores = queries @ project_heads(x, key, [0, 2, 3, 1])
        context = graph.Softmax(scores, axis=-1) @ project_heads(x, value, [0, 2, 1, 3])
        return _apply_linear(graph.Reshape(graph.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, -1]), out)

    def feed_forward(self, x: Value, name: str, scale: Any = 1.0) -> Value:
        hidden = self.graph.Gelu(_apply_linear(x, self.tensors.get_layer(f"{name}.fc1")), approximate=self.gelu)
        return _apply_linear(hidden, _scale_weights(self.tensors.get_layer(f"{name}.fc2"), scale))


def _apply_linear(x: Value, layer: LinearWeights) -> Value:
    return x @ layer[0].T + layer[1]


def _scale_weights(layer: LinearWeights, factor: Any) -> LinearWeights:
    """Returns weights whose outputs are those of `layer` times `factor`."""
    factor = np.asarray(factor, np.float32)
    return layer[0] * factor[..., None], layer[1] * factor


def build_dinov2(weights: Path, size: int) -> Any:
    graph, tensors = Graph(), Tensors(weights, "DINOv2")
    positions = tensors["embeddings.position_embeddings"][0]
    encoder = _Encoder(graph, tensors, read_config(weights / "config.json")["num_attention_heads"], "none")
    x, grid_size = encoder.embed_patches("embeddings.patch_embeddings.projection", size)
    x += resize_position_embeddings(positions[1:], grid_size)
    x = graph.Concat(tensors["embeddings.cls_token"] + positions[0], x, axis=1)
    for name in tensors.list_blocks("encoder.layer"):
        attention = f"{name}.attention"
        query, key, value = (tensors.get_layer(f"{attention}.attention.{part}") for part in ("query", "key", "value"))
        out = _scale_weights(tensors.get_layer(f"{attention}.output.dense"), tensors[f"{name}.layer_scale1.lambda1"])
        y = encoder.normalise(x, f"{name}.norm1")
        x += encoder.attend(y, y, query, key, value, out)
        y = encoder.normalise(x, f"{name}.norm2")
        x += encoder.feed_forward(y, f"{name}.mlp", tensors[f"{name}.layer_scale2.lambda1"])
    return graph.finish({"tokens": (encoder.normalise(x, "layernorm"), (1, None, None))})


def read_siglip_head_count(weights: Path, modality: str) -> int:
    config = read_config(weights / "config.json").get(f"{modality}_config", {})
    return config.get("num_attention_heads", SIGLIP_HEAD_COUNT)


def get_pooling_projections(tensors: Tensors) -> list[LinearWeights]:
    """Returns the query, key, value and output projections of SigLIP's attention pooling."""
    name = "vision_model.head.attention"
    kernels, biases = (np.split(tensors[f"{name}.in_proj_{part}"], 3) for part in ("weight", "bias"))
    return [*zip(kernels, biases, strict=True), tensors.get_layer(f"{name}.out_proj")]


def _create_siglip_encoder(weights: Path, modality: str) -> _Encoder:
    return _Encoder(Graph(), Tensors(weights, "SigLIP"), read_siglip_head_count(weights, modality), "tanh")


def _apply_siglip_blocks(encoder: _Encoder, x: Value, modality: str) -> Value:
    for name in encoder.tensors.list_blocks(f"{modality}_model.encoder.layers"):
        layers = (encoder.tensors.get_layer(f"{name}.self_attn.{part}_proj") for part in ("q", "k", "v", "out"))
        y = encoder.normalise(x, f"{name}.layer_norm1")
        x += encoder.attend(y, y, *layers)
        x += encoder.feed_forward(encoder.normalise(x, f"{name}.layer_norm2"), f"{name}.mlp")
    return x


def build_siglip(weights: Path, size: int) -> Any:
    encoder = _create_siglip_encoder(weights, "vision")
    graph, tensors, head = encoder.graph, encoder.tensors, "vision_model.head"
    x, grid_size = encoder.embed_patches("vision_model.embeddings.patch_embedding", size)
    x += resize_position_embeddings(tensors["vision_model.embeddings.position_embedding.weight"], grid_size)
    tokens = encoder.normalise(_apply_siglip_blocks(encoder, x, "vision"), "vision_model.post_layernorm")
    x = encoder.attend(graph.constant(tensors[f"{head}.probe"]), tokens, *get_pooling_projections(tensors))
    x += encoder.feed_forward(encoder.normalise(x, f"{head}.layernorm"), f"{head}.mlp")
    return graph.finish({"tokens": (tokens, (1, None, None)), "pooled": (x[:, 0], (1, None))})


def embed_siglip_prompts(weights: Path, prompts: Sequence[str]) -> np.ndarray:
    from sentencepiece import SentencePieceProcessor

    from ...graphs.head import Session

    encoder = _create_siglip_encoder(weights, "text")
    graph, tensors = encoder.graph, encoder.tensors
    x = graph.input("tokens", ("sentences", MAX_TEXT_TOKENS, None))
    x = _apply_siglip_blocks(encoder, x + tensors["text_model.embeddings.position_embedding.weight"], "text")
    x = _apply_linear(encoder.normalise(x, "text_model.final_layer_norm")[:, -1], tensors.get_layer("text_model.head"))
    scaled = graph.LpNormalization(x, axis=1) * np.exp(tensors["logit_scale"])
    session = Session(graph.finish({"vectors": (scaled, ("sentences", None))}).SerializeToString())
    tokenizer = SentencePieceProcessor(str(weights / "tokenizer.model"))

    def embed_tokens(prompt: str) -> np.ndarray:
        ids = [*tokenizer.encode(prompt.lower()), tokenizer.eos_id()]  # trained on lower case
        if len(ids) > MAX_TEXT_TOKENS:
            raise WastebenchError(f"A SigLIP prompt is limited to about 50 words. Shorten or split {prompt[:60]!r}...")
        padded = ids + [tokenizer.pad_id()] * (MAX_TEXT_TOKENS - len(ids))
        return tensors.read_rows("text_model.embeddings.token_embedding.weight", padded)

    return session(np.stack([embed_tokens(prompt) for prompt in prompts]))
