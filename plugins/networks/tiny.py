"""A model under 1.08 MB, the size of Nnamoko et al.'s: the first part of a pretrained MobileNetV2, fine-tuned."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np

from wastebench import WastebenchError, require_positive

from ..adapters import KerasModel
from ..backbones.builtin import MOBILENET_V2 as BACKBONE
from ..backbones.checkpoints import get_checkpoint_name, locate_weights
from ..settings_file import read_settings, write_settings
from ..training.epochs import choose_epochs

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

BLOCK_COUNT = 12  # plus the next block's expansion layer: the maximum within the size limit
MIN_EPOCHS, MIN_STEPS = 3, 600
WEIGHTS_FILE = "weights.npz"


@dataclass(kw_only=True)
class TinyMobileNet(KerasModel):
    epochs: Annotated[int | None, f"if unset, {MIN_EPOCHS}, or as many as {MIN_STEPS} steps need"] = None  # type: ignore[assignment]
    learning_rate: float = 1e-3
    keep: Literal["last", "best"] = "last"
    size: Annotated[int, "input image size in pixels"] = 112
    freeze_blocks: Annotated[int, "number of initial blocks that stay frozen; they are the slowest to train"] = 7
    weights: Annotated[Path | None, "directory of a local checkpoint to use instead of downloading one"] = None

    anneal: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "size")
        if not 0 < self.freeze_blocks <= BLOCK_COUNT:
            raise WastebenchError(f"--param freeze_blocks must be from 1 to {BLOCK_COUNT}, not {self.freeze_blocks}.")
        self.weights_directory = locate_weights(BACKBONE, self.weights)
        self.checkpoint = get_checkpoint_name(BACKBONE, self.weights)

    def build(self, classes: int) -> Any:
        from ..backbones.keras.adapter import freeze_first_blocks

        network = _build_network(self.size, classes, self.weights_directory)
        freeze_first_blocks(network, BACKBONE, self.freeze_blocks)
        return network

    def _resolve_epochs(self, image_count: int, run: Run) -> int:
        return self.epochs or choose_epochs(image_count, self.batch_size, MIN_STEPS, MIN_EPOCHS, run)

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        super().fit(train, val, run)
        _unpack_weights(self.network, _pack_weights(self.network))  # evaluate the fp16 weights that are saved

    def save(self, folder: Path) -> None:
        np.savez_compressed(folder / WEIGHTS_FILE, allow_pickle=False, **_pack_weights(self.network))
        write_settings(folder, size=self.size, classes=self.network.output_shape[1], checkpoint=self.checkpoint)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model, settings = cls.__new__(cls), read_settings(folder)  # skips __post_init__, which downloads weights
        model.checkpoint, model.size = settings["checkpoint"], settings["size"]
        model.network = _build_network(model.size, settings["classes"], None)
        with np.load(folder / WEIGHTS_FILE) as archive:
            _unpack_weights(model.network, dict(archive))
        return model


def _build_network(size: int, classes: int, weights: Path | None) -> Any:
    from keras import layers

    from .truncated import build_classifier, build_truncated_backbone

    backbone = build_truncated_backbone(weights, size, f"block_{BLOCK_COUNT}_expand_relu")
    for layer in backbone.layers:
        # Batch statistics are slow on a CPU, so the pretrained ones stay.
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    return build_classifier(backbone, layers.Dense(classes, "softmax"))


def _pack_weights(network: Any) -> dict[str, np.ndarray]:
    """Returns the kernels in fp16 and the vectors in fp32: they are few, and some variances underflow in fp16."""
    weights = network.get_weights()
    return {
        "kernels": np.concatenate([weight.ravel() for weight in weights if weight.ndim > 1], dtype=np.float16),
        "vectors": np.concatenate([weight for weight in weights if weight.ndim == 1]),
    }


def _unpack_weights(network: Any, packed: dict[str, np.ndarray]) -> None:
    for weight in network.weights:
        kind = "kernels" if weight.ndim > 1 else "vectors"
        values, packed[kind] = np.split(packed[kind], [np.prod(weight.shape)])
        weight.assign(values.reshape(weight.shape).astype(np.float32))
