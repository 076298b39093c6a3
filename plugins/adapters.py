"""Base classes that make a Keras network or a scikit-learn estimator a wastebench model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np

from wastebench import CodeVersion, require_positive

from . import versions
from .settings_file import read_settings, write_settings
from .training.cpu_workarounds import pad_prediction

if TYPE_CHECKING:
    from wastebench import Exported, ExportRequest, Images, LabelledImages, Run, TrainingImages


@dataclass(kw_only=True)
class KerasModel(ABC):
    """Subclass it as a keyword-only dataclass and implement `build`. Fields become `--param` options."""

    seed: int
    epochs: Annotated[int, "number of passes over the training set"] = 10
    batch_size: Annotated[int, "images per training step"] = 32
    learning_rate: Annotated[float, "the optimiser's learning rate"] = 1e-3
    keep: Annotated[Literal["last", "best"], "keep the last epoch's weights, or the best on validation"] = "best"

    optimizer: ClassVar[str] = "adam"
    anneal: ClassVar[bool] = False
    code: ClassVar[CodeVersion] = versions.ADAPTERS | versions.TRAINING

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "batch_size", "learning_rate")
        import_module(".training.loop", __package__)  # imported here so that it doesn't count as training time

    @abstractmethod
    def build(self, classes: int) -> Any:
        """Returns a network from fixed-size RGB images in [0, 255] to a softmax over `classes` classes."""

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        from .training.loop import Schedule, reset_random_state, train_on_images

        reset_random_state(self.seed)
        self.network = self.build(len(run.class_names))
        epochs = self._resolve_epochs(len(train), run)
        schedule = Schedule(epochs, self.batch_size, self.learning_rate, self.optimizer, self.keep, anneal=self.anneal)
        train_on_images(self.network, train, val, schedule, run)

    def _resolve_epochs(self, image_count: int, run: Run) -> int:
        return self.epochs

    def _predict_batches(self, network: Any, images: Images) -> np.ndarray:
        from .training.loop import is_tensorflow_on_cpu

        predict = pad_prediction(network.predict_on_batch) if is_tensorflow_on_cpu() else network.predict_on_batch
        batches = images.batches(tuple(network.input_shape[1:3]), self.batch_size)
        return np.concatenate([predict(batch.astype(np.float32)) for batch in batches])

    def predict_proba(self, images: Images) -> np.ndarray:
        return self._predict_batches(self.network, images)

    def embed(self, images: Images) -> np.ndarray:
        import keras

        return self._predict_batches(keras.Model(self.network.inputs[0], self.network.layers[-1].input), images)

    def export(self, request: ExportRequest) -> Exported:
        import keras

        from .export.writer import write_network

        outputs = [self.network.outputs[0]]
        if request.references is not None:
            outputs.append(self.network.layers[-1].input)
        return write_network(request, keras.Model(self.network.inputs[0], outputs, name=self.network.name))

    def parameter_count(self) -> int:
        return self.network.count_params()

    def save(self, folder: Path) -> None:
        import keras

        # An uncompiled model saves no optimiser state, which prediction doesn't need.
        uncompiled = keras.Model(self.network.inputs[0], self.network.outputs[0])
        uncompiled.save(folder / "network.keras")
        write_settings(folder, seed=self.seed, batch_size=self.batch_size)

    @classmethod
    def load(cls, folder: Path) -> Self:
        import keras

        model = cls(**read_settings(folder))
        model.network = keras.saving.load_model(folder / "network.keras", compile=False)
        return model


@dataclass(kw_only=True)
class SklearnModel(ABC):
    """Subclass it as a keyword-only dataclass and implement `build` and `features`. Fields become `--param` options."""

    seed: int
    size: Annotated[int, "input image size in pixels"] = 64
    views: Annotated[int, "augmented copies per training image"] = 5

    code: ClassVar[CodeVersion] = versions.ADAPTERS | CodeVersion({}, ["joblib", "scikit-learn"])

    def __post_init__(self) -> None:
        require_positive(self, "size", "views")

    @abstractmethod
    def build(self) -> Any:
        """Returns an estimator with `fit` and `predict_proba`."""

    @abstractmethod
    def features(self, image: np.ndarray) -> np.ndarray:
        """Returns the feature vector of one uint8 RGB image of `size` × `size`."""

    def embed(self, images: Images) -> np.ndarray:
        return np.stack([self.features(image) for image in images.stream(self.size)])

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        views = train.views(self.views)
        self.estimator = self.build().fit(self.embed(views), views.labels)

    def predict_proba(self, images: Images) -> np.ndarray:
        return self.estimator.predict_proba(self.embed(images))

    def save(self, folder: Path) -> None:
        import joblib

        joblib.dump(vars(self), folder / "model.joblib")

    @classmethod
    def load(cls, folder: Path) -> Self:
        import joblib

        model = cls.__new__(cls)
        vars(model).update(joblib.load(folder / "model.joblib"))
        return model
