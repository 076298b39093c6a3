"""Loads a transformers checkpoint's image encoder and preprocessing."""

import inspect
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from wastebench import BackboneSpec, Normalisation, Resizing, WastebenchError

from .adapter import get_first_line

SAFE_LOADING_OPTIONS = {"trust_remote_code": False, "local_files_only": True}
PROBE_SHAPES = ((301, 403), (517, 260))

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _load_pretrained(auto_class: Any, weights: Path, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(weights, **SAFE_LOADING_OPTIONS, **options)
    except (ValueError, OSError, ImportError, KeyError) as error:
        if "trust_remote_code" in str(error):  # transformers has no exception type for this
            raise WastebenchError("This model needs remote code, which wastebench never runs.") from None
        cause = get_first_line(error)
        raise WastebenchError(f"transformers {transformers.__version__} can't load this model: {cause}") from error


def resolve_preprocessing(backbone: BackboneSpec, weights: Path) -> BackboneSpec:
    """Reads the image processor's settings and checks them against its output, since processor classes differ."""
    processor = _load_pretrained(transformers.AutoImageProcessor, weights, backend="pil")
    size, resizing = _read_resizing(processor)
    resolved = replace(backbone, size=size, resizing=resizing, normalisation=_read_normalisation(processor))
    if not all(_is_equivalent(resolved, processor, shape) for shape in PROBE_SHAPES):
        print(
            f"{type(processor).__name__} does more than resize to one square and normalise. Images are resized to "
            f"{size}×{size} ({resizing.fit}, {resizing.interpolation}) instead.",
            file=sys.stderr,
        )
    return resolved


def _read_resizing(processor: Any) -> tuple[int, Resizing]:
    sizes, crop_sizes = (
        {name: value for name, value in dict(getattr(processor, setting, None) or {}).items() if value}
        for setting in ("size", "crop_size")
    )
    resample = getattr(processor, "resample", None)
    interpolation = "bicubic" if resample is None else Image.Resampling(int(resample)).name.lower()
    fit = "shorter" if "shortest_edge" in sizes else "squash"
    size = resized_size = sizes.get("shortest_edge") or sizes.get("height") or sizes.get("longest_edge") or 224
    if crop_fraction := getattr(processor, "crop_pct", None):  # ConvNeXt's rule, which ResNet's checkpoints use too
        fit, resized_size = ("shorter", int(size / crop_fraction)) if size < 384 else ("squash", size)
    elif getattr(processor, "do_center_crop", False) and crop_sizes:
        size = crop_sizes["height"]
    return size, Resizing(interpolation, fit, size / resized_size)


def _read_normalisation(processor: Any) -> Normalisation:
    scale = 255 * processor.rescale_factor if getattr(processor, "do_rescale", False) else 255
    mean, std = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0, 1)
    return Normalisation(
        (np.broadcast_to(mean, 3) / scale).tolist(),
        (np.broadcast_to(std, 3) / scale).tolist(),
        bool(getattr(processor, "do_flip_channel_order", False)),
    )


def _is_equivalent(backbone: BackboneSpec, processor: Any, shape: tuple[int, int]) -> bool:
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8))
    expected = np.moveaxis(np.asarray(processor(images=image)["pixel_values"][0]), 0, -1)
    normalisation = backbone.normalisation
    actual = np.asarray(backbone.resizing.apply(image, (backbone.size, backbone.size))) / 255
    actual = actual[..., ::-1] if normalisation.blue_first else actual
    expected = expected * normalisation.std + normalisation.mean
    return actual.shape == expected.shape and np.allclose(actual, expected, atol=0.01)


class ImageEncoder(torch.nn.Module):
    """Outputs the last feature maps or tokens, and the image embedding.

    The embedding is `get_image_features` or the pooler's output; without a pooler, the class token or else the mean.
    """

    def __init__(self, weights: Path, size: int) -> None:
        super().__init__()
        options = {"use_safetensors": True, "dtype": torch.float32, "output_loading_info": True}
        self.network, loading_info = _load_pretrained(transformers.AutoModel, weights, **options)
        # transformers initialises missing weights randomly. A classifier's checkpoint has no pooler.
        missing = {
            name for name in loading_info["missing_keys"] if not name.endswith(("mask_token", "num_batches_tracked"))
        }
        self.has_pooler = not any(name.startswith("pooler.") for name in missing)
        if missing_weights := sorted(name for name in missing if not name.startswith("pooler.")):
            raise WastebenchError(
                f"The checkpoint is missing {len(missing_weights)} weights, such as {missing_weights[0]}."
            )
        if hasattr(self.network.config, "mask_ratio"):  # a masked autoencoder masks patches during inference too
            self.network.config.mask_ratio = 0
        self.has_class_token = any(name.endswith("cls_token") for name, _ in self.network.named_parameters())
        self.method = "get_image_features" if hasattr(self.network, "get_image_features") else "forward"
        if self.method != "forward" and hasattr(self.network, "text_model"):
            del self.network.text_model
        keywords = inspect.signature(getattr(self.network, self.method)).parameters
        config = getattr(self.network.config, "vision_config", self.network.config)
        is_resized = "interpolate_pos_encoding" in keywords and size != getattr(config, "image_size", size)
        self.options = {"interpolate_pos_encoding": True} if is_resized else {}

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = getattr(self.network, self.method)(pixel_values=pixels, **self.options)
        hidden = output.last_hidden_state
        if self.has_pooler and getattr(output, "pooler_output", None) is not None:
            return hidden, output.pooler_output.flatten(1)
        if hidden.ndim == 4:
            return hidden, hidden.mean((2, 3))
        return hidden, hidden[:, 0] if self.has_class_token else hidden.mean(1)
