"""The papers' networks that are trained from scratch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from wastebench import WastebenchError, require_positive

from ..adapters import KerasModel
from ..backbones.runtime import has_bf16

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

ImageSize = Annotated[int, "input image size in pixels"]


@dataclass(kw_only=True)
class FromScratch(KerasModel):
    precision: Annotated[Literal["fp32", "bf16"], "numeric precision of training; prediction uses fp32"] = "fp32"

    def __post_init__(self) -> None:
        super().__post_init__()
        from ..training.loop import is_tensorflow_on_cpu

        if self.precision == "bf16" and not (is_tensorflow_on_cpu() and has_bf16()):
            raise WastebenchError("precision=bf16 needs TensorFlow on a CPU that supports bf16. Use precision=fp32.")

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        if self.precision == "fp32":
            return super().fit(train, val, run)
        from ..training.cpu_kernels import enable_mixed_precision

        with enable_mixed_precision():
            return super().fit(train, val, run)


@dataclass(kw_only=True)
class SimpleCnn(FromScratch):
    """Marin et al., table 4."""

    epochs: int = 150
    batch_size: int = 16
    learning_rate: float = 1e-4
    keep: Literal["last", "best"] = "last"
    size: ImageSize = 224

    def build(self, classes: int) -> Any:
        import keras
        from keras import layers

        def build_convolution(filters: int) -> list[Any]:
            return [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]

        require_positive(self, "size")
        return keras.Sequential(
            [
                keras.Input((self.size, self.size, 3)),
                layers.Rescaling(1 / 255),
                *build_convolution(64),
                *build_convolution(64),
                layers.MaxPooling2D(3, 2),
                *build_convolution(128),
                *build_convolution(128),
                layers.MaxPooling2D(3, 2),
                *build_convolution(512),
                layers.GlobalAveragePooling2D(),
                layers.Dense(classes, activation="softmax"),
            ]
        )


@dataclass(kw_only=True)
class AlexNet(FromScratch):
    """Patrizi et al., table 3."""

    epochs: int = 20
    learning_rate: float = 1e-4  # as in their notebook. At the paper's 1e-3, it learns only the class priors
    keep: Literal["last", "best"] = "last"
    size: ImageSize = 256

    def build(self, classes: int) -> Any:
        import keras
        from keras import layers

        def build_convolution(filters: int, kernel: int, strides: int = 1) -> Any:
            return layers.Conv2D(filters, kernel, strides, "same", activation="relu")

        require_positive(self, "size")
        return keras.Sequential(
            [
                keras.Input((self.size, self.size, 3)),
                # VGG16's preprocessing, without its channel swap, which is irrelevant with random initial weights.
                layers.Rescaling(1.0, [-123.68, -116.779, -103.939]),
                build_convolution(96, 11, 4),
                layers.MaxPooling2D(3, 2, "same"),
                build_convolution(192, 5),
                layers.MaxPooling2D(3, 2, "same"),
                build_convolution(288, 3),
                build_convolution(288, 3),
                build_convolution(192, 3),
                layers.MaxPooling2D(3, 2),
                layers.Flatten(),
                layers.Dense(4096, activation="relu"),
                layers.Dense(4096, activation="relu"),
                layers.Dense(classes, activation="softmax"),
            ]
        )


@dataclass(kw_only=True)
class SmallCnn(FromScratch):
    """Nnamoko et al. The layer widths are wastebench's, chosen to approximate the paper's file sizes."""

    epochs: int = 50
    learning_rate: float = 1.0
    width: Annotated[int, "input image width in pixels"] = 80
    height: Annotated[int, "input image height in pixels"] = 45

    optimizer: ClassVar[str] = "adadelta"

    def build(self, classes: int) -> Any:
        import keras
        from keras import layers

        require_positive(self, "width", "height")
        network = keras.Sequential([keras.Input((self.height, self.width, 3)), layers.Rescaling(1 / 255)])
        for filters in (16, 32, 64, 128, 128):
            # oneDNN's implicit padding is 30 times slower on a feature map that is smaller than the kernel.
            if is_tiny := min(network.output_shape[1:3]) < 3:
                network.add(layers.ZeroPadding2D(1))
            network.add(layers.Conv2D(filters, 3, padding="valid" if is_tiny else "same", activation="relu"))
            network.add(layers.MaxPooling2D(2))
        network.add(layers.Flatten())
        network.add(layers.Dense(48, activation="relu"))
        network.add(layers.Dropout(0.5))
        network.add(layers.Dense(classes, activation="softmax"))
        return network
