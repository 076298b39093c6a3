"""The 1 MB and 5 MB students: pretrained mobile networks, fine-tuned on the teacher's soft labels."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np

from wastebench import require_positive

from ..adapters import KerasModel
from ..backbones.builtin import MOBILENET_V2 as BACKBONE
from ..backbones.checkpoints import get_checkpoint_name, locate_weights
from ..settings_file import read_settings, write_settings
from ..training.epochs import choose_epochs
from .schedule import BATCH_SIZE, MIN_EPOCHS, get_min_steps
from .teacher import DEFAULT_TEACHER, Confidence, Teacher, create_transfer_set, validate_confidence
from .weights import quantize_weights, restore_weights

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

WEIGHTS_FILE = "weights.npz"


@dataclass(kw_only=True)
class DistilledNetwork(KerasModel):
    output_layer: str  # where the backbone is truncated
    teacher: Teacher = DEFAULT_TEACHER
    confidence: Confidence = 0.7
    epochs: Annotated[int | None, "if unset, derived from the number of images"] = None  # type: ignore[assignment]
    batch_size: int = BATCH_SIZE
    learning_rate: float = 1e-3
    keep: Literal["last", "best"] = "last"
    size: Annotated[int, "input image size in pixels"] = 160
    freeze_blocks: Annotated[int, "number of initial blocks that stay frozen; they are the slowest to train"] = 7
    views: Annotated[int, "copies per training image that --augment makes and the teacher labels"] = 5
    weights: Annotated[Path | None, "directory of a local checkpoint to use instead of downloading one"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "size", "views", "freeze_blocks")
        validate_confidence(self.confidence)
        self.weights_directory = locate_weights(BACKBONE, self.weights)
        self.checkpoint = get_checkpoint_name(BACKBONE, self.weights)

    def build(self, classes: int) -> Any:
        from keras import initializers, layers

        from ..networks.truncated import build_classifier, build_truncated_backbone

        backbone = build_truncated_backbone(self.weights_directory, self.size, self.output_layer)
        head = layers.Dense(classes, "softmax", kernel_initializer=initializers.RandomNormal(stddev=0.01))
        return build_classifier(backbone, head)

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        from ..backbones.keras.adapter import freeze_first_blocks
        from ..training.loop import Batch, Schedule, fuse_layers, reset_random_state, train_network
        from .batches import decode_images, draw_batches

        transfer_set = create_transfer_set(train.views(self.views), self.confidence, run)
        self.checkpoint = transfer_set.describe_checkpoints(self.checkpoint)
        reset_random_state(self.seed)
        self.network = self.build(len(run.class_names))
        freeze_first_blocks(self.network, BACKBONE, self.freeze_blocks)
        image_count = len(transfer_set.soft_labels)
        epochs = self.epochs or choose_epochs(image_count, self.batch_size, get_min_steps(image_count), MIN_EPOCHS, run)
        schedule = Schedule(epochs, self.batch_size, self.learning_rate, keep=self.keep, anneal=True)

        def get_batches(epoch: int) -> Iterator[Batch]:
            rng = np.random.default_rng([self.seed, epoch])
            return draw_batches(pixels, transfer_set.soft_labels, self.size, self.batch_size, rng)

        def get_validation_batches() -> Iterator[Batch]:
            one_hot = np.eye(len(run.class_names), dtype=np.float32)
            return ((batch, one_hot[labels]) for batch, labels in val.labelled_batches(self.size, self.batch_size))

        with TemporaryFile(dir=run.checkpoints) as file, fuse_layers(self.network), _fold_frozen_layers(self.network):
            pixels = decode_images(transfer_set.sources, self.size, file)
            train_network(
                self.network,
                get_batches,
                image_count,
                get_validation_batches,
                schedule,
                run,
                loss_function=_compute_kl_divergence,
            )
        self.quantized_weights = quantize_weights(self.network)
        restore_weights(self.network, **self.quantized_weights)  # evaluate the weights that are saved

    def save(self, folder: Path) -> None:
        np.savez_compressed(folder / WEIGHTS_FILE, allow_pickle=False, **self.quantized_weights)
        write_settings(
            folder,
            output_layer=self.output_layer,
            size=self.size,
            classes=self.network.output_shape[1],
            checkpoint=self.checkpoint,
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        model, settings = cls.__new__(cls), read_settings(folder)  # skips __post_init__, which downloads weights
        model.output_layer, model.size, model.checkpoint = (
            settings[name] for name in ("output_layer", "size", "checkpoint")
        )
        model.weights_directory = None
        model.network = model.build(settings["classes"])
        with np.load(folder / WEIGHTS_FILE) as archive:
            model.quantized_weights = dict(archive)
        restore_weights(model.network, **model.quantized_weights)
        return model


def _fold_frozen_layers(network: Any) -> AbstractContextManager[None]:
    from ..training.loop import is_tensorflow_on_cpu

    if not is_tensorflow_on_cpu():
        return nullcontext()
    from ..training.cpu_kernels import fold_frozen_batch_norm

    return fold_frozen_batch_norm(network)


def _compute_kl_divergence(targets: Any, probabilities: Any) -> Any:
    """Unlike Keras's, it uses the logits, so a confidently wrong prediction keeps its gradient."""
    from keras import ops

    return ops.categorical_crossentropy(targets, probabilities) - ops.categorical_crossentropy(targets, targets)
