"""The parameters that every BACKBONE-HEAD model has."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from wastebench import WastebenchError, find_backbone, require_positive

from ..backbones.checkpoints import get_checkpoint_name, locate_weights
from ..backbones.extractor import Extractor
from ..backbones.gpu_loaders import can_use_gpu, get_pretrained_loaders
from ..backbones.runtime import has_bf16

if TYPE_CHECKING:
    from wastebench import Run


@dataclass(kw_only=True)
class TransferSettings:
    seed: int
    backbone: Annotated[str, "the backbone's name, or several joined by +"]
    scheme: Annotated[
        Literal["frozen", "finetune", "staged"],
        "freeze the backbone, fine-tune it, or train a dense head first and then fine-tune",
    ] = "frozen"
    size: Annotated[int | None, "input image size in pixels; if unset, the backbone's default"] = None
    weights: Annotated[Path | None, "directory of a local checkpoint to use instead of downloading one"] = None
    views: Annotated[int, "augmented copies per training image, for a head on cached features"] = 5
    epochs: Annotated[int, "training epochs of a neural head or of fine-tuning"] = 100
    frozen_epochs: Annotated[int | None, "epochs before scheme=staged unfreezes; if unset, a quarter"] = None
    batch_size: Annotated[int, "images per training step of a neural head or of fine-tuning"] = 16
    learning_rate: Annotated[float | None, "learning rate while frozen; if unset, the backbone's default"] = None
    finetune_rate: Annotated[float | None, "learning rate of fine-tuning; if unset, the backbone's default"] = None
    freeze_blocks: Annotated[int | None, "number of initial blocks that stay frozen during fine-tuning"] = None
    keep: Annotated[Literal["last", "best"], "keep the last epoch's weights, or the best on validation"] = "last"
    precision: Annotated[
        Literal["fp32", "fp16", "bf16", "int8"],
        "numeric precision of feature extraction: fp16 on a GPU, bf16 and int8 on the CPU",
    ] = "fp32"

    pooled: ClassVar[bool] = True
    is_neural: ClassVar[bool] = False
    # The dense head that trains with the backbone, or on its features.
    units: ClassVar[tuple[int, ...]] = (256, 128)
    batch_norm: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive(
            self, "size", "views", "epochs", "frozen_epochs", "batch_size", "learning_rate", "finetune_rate"
        )
        if self.scheme == "frozen" and (self.freeze_blocks or self.finetune_rate):
            raise WastebenchError("freeze_blocks and finetune_rate need --param scheme=finetune or staged.")
        if self.scheme == "staged" and self.head_epochs >= self.epochs:
            raise WastebenchError(
                f"scheme=staged needs epochs above frozen_epochs ({self.head_epochs}), not {self.epochs}."
            )
        if self.precision == "bf16" and not has_bf16():
            raise WastebenchError("This CPU doesn't support bf16. Try --param precision=int8, or fp16 on a GPU.")
        self.backbones = [find_backbone(name) for name in self.backbone.split("+")]
        if len(self.backbones) > 1 and (self.weights or self.scheme != "frozen"):
            raise WastebenchError("Concatenated backbones support neither --param scheme nor --param weights.")
        if self.scheme != "frozen" and not self.backbones[0].keras:
            raise WastebenchError(
                f"scheme={self.scheme!r} needs a Keras backbone, which {self.backbone} is not. Use scheme='frozen'."
            )
        if self.precision in ("fp32", "fp16"):
            self._check_gpu()
        # Downloaded here so that it doesn't count as training time.
        self.weight_directories = [locate_weights(backbone, self.weights) for backbone in self.backbones]
        self.checkpoint = " + ".join(get_checkpoint_name(backbone, self.weights) for backbone in self.backbones)

    def _check_gpu(self) -> None:
        """Also imports the GPU's framework, so that the import doesn't count as training time."""
        for backbone in self.backbones:
            if not can_use_gpu(get_pretrained_loaders(backbone, None, None, self.pooled)) and self.precision == "fp16":
                raise WastebenchError(
                    f"precision=fp16 needs a GPU, and torch, JAX and TensorFlow have none for {backbone.name}. "
                    "With an NVIDIA GPU, pip install '.[torch]'. On a CPU, try precision=bf16 or int8."
                )

    @classmethod
    def ignored_parameters(cls, settings: Mapping[str, Any]) -> set[str]:
        """Returns the parameters that have no effect under `settings`, such as `epochs` for a frozen linear probe."""
        ignored = set() if settings["scheme"] == "staged" else {"frozen_epochs"}
        if settings["scheme"] == "finetune":
            return ignored | {"learning_rate"}
        trains_network = cls.is_neural or settings["scheme"] == "staged"
        return ignored if trains_network else ignored | {"epochs", "batch_size", "learning_rate", "keep"}

    @property
    def head_epochs(self) -> int:
        return self.epochs if self.scheme == "frozen" else self.frozen_epochs or max(1, self.epochs // 4)

    @property
    def learning_rates(self) -> tuple[float, float]:
        """The learning rates with a frozen backbone and during fine-tuning."""
        defaults = self.backbones[0].learning_rates
        return self.learning_rate or defaults.frozen, self.finetune_rate or defaults.finetune

    def load_extractors(self, run: Run) -> list[Extractor]:
        names = self.checkpoint.split(" + ")
        return [
            Extractor.from_pretrained(backbone, weights, name, self.size, run.cache, self.pooled)
            for backbone, weights, name in zip(self.backbones, self.weight_directories, names, strict=True)
        ]
