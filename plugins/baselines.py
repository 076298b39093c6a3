"""Baselines without a neural network: uniform random, majority class, and a random forest on colour features."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np

from wastebench import require_positive

from .graphs.head import Head
from .heads.classical import Forest, fit_forest
from .settings_file import GRAPHS_FORMAT, read_settings, write_settings

if TYPE_CHECKING:
    from wastebench import Cache, Images, LabelledImages, Run, TrainingImages

IMAGE_SIZE = 96


@dataclass
class _Baseline:
    seed: int
    class_priors: list[float] = field(init=False, default_factory=list)

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        self.class_priors = (np.bincount(train.labels, minlength=len(run.class_names)) / len(train)).tolist()

    def parameter_count(self) -> int:
        return 0

    def save(self, folder: Path) -> None:
        write_settings(folder, seed=self.seed, shares=self.class_priors)

    @classmethod
    def load(cls, folder: Path) -> Self:
        settings = read_settings(folder)
        model = cls(settings["seed"])
        model.class_priors = settings["shares"]
        return model


class RandomGuess(_Baseline):
    def predict_proba(self, images: Images) -> np.ndarray:
        # Seeded per image, so that a prediction doesn't depend on the rest of the batch.
        scores = np.array(
            [np.random.default_rng([self.seed, int(key, 16)]).random(len(self.class_priors)) for key in images.keys]
        )
        return scores / scores.sum(axis=1, keepdims=True)


class Majority(_Baseline):
    def predict_proba(self, images: Images) -> np.ndarray:
        return np.tile(self.class_priors, (len(images), 1))


def extract_colour_features(image: np.ndarray) -> np.ndarray:
    import cv2

    hsv, lab = cv2.cvtColor(image, cv2.COLOR_RGB2HSV), cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
    histogram = cv2.calcHist([hsv], [0, 1, 2], None, [12, 4, 3], [0, 180, 0, 256, 0, 256]).ravel() / IMAGE_SIZE**2
    features = [histogram, cv2.resize(lab, (3, 3), interpolation=cv2.INTER_AREA), *cv2.meanStdDev(lab)]
    grey = lab[..., 0].astype(np.float32)
    for _ in range(3):  # histograms of gradient magnitude and orientation, at three scales
        magnitude, angle = cv2.cartToPolar(cv2.Sobel(grey, -1, 1, 0), cv2.Sobel(grey, -1, 0, 1))
        magnitudes = np.bincount(np.log2(magnitude + 1).astype(int).clip(max=9).ravel(), minlength=10)
        orientations = np.bincount((angle.ravel() * 8 / np.pi).astype(int) % 8, magnitude.ravel(), 8)
        features += [magnitudes / magnitude.size, np.sort(orientations) / (orientations.sum() + 1)]
        grey = cv2.pyrDown(grey)
    return np.concatenate([np.ravel(feature) for feature in features], dtype=np.float32)


def _extract_all(images: Images) -> np.ndarray:
    return np.stack([extract_colour_features(image) for image in images.stream(IMAGE_SIZE)])


@dataclass(kw_only=True)
class ColourForest:
    seed: int
    trees: Annotated[int, "number of trees in the forest"] = 200
    views: Annotated[int, "augmented copies per training image"] = 5

    def __post_init__(self) -> None:
        require_positive(self, "trees", "views")
        for module in ("cv2", "onnx", "onnxruntime", *Forest.imports):  # kept out of the training time
            import_module(module)
        self._cache: Cache | None = None

    def use_cache(self, cache: Cache) -> None:
        self._cache = cache

    def embed(self, images: Images) -> np.ndarray:
        return self._cache.rows(["colour features"], images, _extract_all) if self._cache else _extract_all(images)

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        self._cache = run.cache
        views = train.views(self.views)
        self._head = Head.from_weights(
            Forest.build_graph, fit_forest(self.embed(views), views.labels, self.trees, self.seed)
        )

    def predict_proba(self, images: Images) -> np.ndarray:
        return self._head(self.embed(images))

    def save(self, folder: Path) -> None:
        write_settings(folder, GRAPHS_FORMAT, seed=self.seed)
        self._head.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls.__new__(cls)  # skips __post_init__, whose imports only fitting needs
        model.seed, model._cache = read_settings(folder)["seed"], None
        model._head = Head.load(folder, Forest.build_graph)
        return model
