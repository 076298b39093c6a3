"""Loads a timm checkpoint's network and preprocessing."""

from dataclasses import replace
from pathlib import Path

import timm
import torch

from wastebench import BackboneSpec, Normalisation, Resizing, WastebenchError

from ..checkpoints import read_config

FIT_BY_CROP_MODE = {"center": "shorter", "squash": "squash", "border": "longer"}


def resolve_preprocessing(backbone: BackboneSpec, weights: Path) -> BackboneSpec:
    data_config = timm.data.resolve_data_config(pretrained_cfg=read_config(weights / "config.json")["pretrained_cfg"])
    channels, height, width = data_config["input_size"]
    if channels != 3 or height != width:
        raise WastebenchError(f"{backbone.name} takes {channels}×{height}×{width} inputs, not square RGB images.")
    red, green, blue = (round(255 * level) for level in data_config["mean"])
    crop = height / int(height / data_config["crop_pct"])
    fit = FIT_BY_CROP_MODE[data_config["crop_mode"]]
    resizing = Resizing(data_config["interpolation"], fit, crop, "round", (red, green, blue))
    normalisation = Normalisation(tuple(data_config["mean"]), tuple(data_config["std"]))
    return replace(backbone, size=height, resizing=resizing, normalisation=normalisation)


class ImageEncoder(torch.nn.Module):
    """Outputs the last feature maps or tokens, and the pre-logits features."""

    def __init__(self, weights: Path, size: int) -> None:
        super().__init__()
        config = read_config(weights / "config.json")
        if not timm.is_model(architecture := config["architecture"]):
            raise WastebenchError(f"timm {timm.__version__} has no architecture {architecture!r}. Upgrade it.")
        # The file is named explicitly, so that timm never loads a pickle from the same directory.
        source = {"file": str(weights / "model.safetensors"), "source": "", "state_dict": None, "custom_load": False}
        options = {"pretrained": True, "pretrained_cfg_overlay": source, "num_classes": 0}
        data_config = config["pretrained_cfg"]
        if data_config.get("fixed_input_size") and size != data_config["input_size"][-1]:
            options["img_size"] = size
        self.network = timm.create_model(f"local-dir:{weights}", **options)

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        maps = self.network.forward_features(pixels)
        pooled = self.network.forward_head(maps, pre_logits=True)
        if not isinstance(maps, torch.Tensor):
            return pooled, pooled
        is_channels_last = maps.ndim == 4 and maps.shape[-1] == self.network.num_features != maps.shape[1]
        return maps.flatten(1, 2) if is_channels_last else maps, pooled
