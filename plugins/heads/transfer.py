"""The base class of BACKBONE-HEAD models: pairs backbones with a head, and fits, saves and loads them."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np

from wastebench import BackboneSpec, CodeVersion, ModelSpec, WastebenchError

from .. import versions
from ..backbones.extractor import CacheLocation, Extractor, get_backbone_version
from ..backbones.storage import link_backbone
from ..graphs.head import Head, HeadWeights
from ..settings_file import GRAPHS_FORMAT, TTA_FORMAT, read_settings, write_settings
from .fine_tuning import finetune_backbone
from .graph_operations import apply_dense_layers, reweight_probabilities
from .settings import TransferSettings
from .tta import TtaName, list_augmented_copies

if TYPE_CHECKING:
    from wastebench import Cache, Exported, ExportRequest, Images, LabelledImages, Run, TrainingImages

    from ..graphs.builder import Value

MAX_LOGIT_ADJUSTMENT = 5
# By default TensorFlow enables oneDNN depending on the CPU's vendor. It was measured to be faster on the others too.
ONEDNN_ENVIRONMENT = {"TF_ENABLE_ONEDNN_OPTS": "1"}


def list_disabled_options(settings: Mapping[str, Any], *names: str) -> set[str]:
    """Returns those of `names` that are switched off. They have no effect, so they stay out of the fingerprint."""
    return {name for name in names if settings.get(name) in (None, False, "none")}


@dataclass(kw_only=True)
class BackboneModel(TransferSettings, ABC):
    """Backbones and a `head`, which maps their features to probabilities and has `save(directory)`."""

    tta: Annotated[TtaName, "test-time augmentation: average the probabilities of 2, 4 or 8 copies"] = "none"

    reads_text: ClassVar[bool] = False
    needs_training: ClassVar[bool] = True
    imports: ClassVar[tuple[str, ...]] = ()  # imported on construction, so that they don't count as training time
    code: ClassVar[CodeVersion] = versions.CLASSICAL_HEADS

    @abstractmethod
    def train_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        """Sets `head` and `head_parameter_count`."""

    @abstractmethod
    def load_head(self, directory: Path) -> None: ...

    @classmethod
    def over(cls, name: str, backbones: Sequence[BackboneSpec]) -> ModelSpec:
        """Returns the spec of the model `name`: this head on `backbones`. Implements `HeadSpec.over`."""
        if len(backbones) > 1 and not (cls.needs_training and cls.pooled):
            raise WastebenchError(f"{name}: this head takes one backbone, not {len(backbones)}.")
        if cls.reads_text and not any(backbone.text for backbone in backbones):
            raise WastebenchError(f"{name}: this head needs a backbone with a text encoder, such as siglip2.")
        code = reduce(operator.or_, map(get_backbone_version, backbones), cls.code | versions.INT8)
        families = [backbone.name.partition("@")[0] for backbone in backbones]
        return ModelSpec(
            name,
            cls,
            f"{cls.__doc__} on {' and '.join(families)} features",
            {"backbone": "+".join(backbone.name for backbone in backbones)},
            family="+".join(families),
            pretraining="; ".join(dict.fromkeys(backbone.pretraining for backbone in backbones)),
            code_url=next((backbone.code_url for backbone in backbones if backbone.code_url), ""),
            environment=ONEDNN_ENVIRONMENT,
            reads_descriptions=cls.reads_text,
            needs_training=cls.needs_training,
            audits_labels=name == "dinov2-lr",
            code=code | versions.FINE_TUNING if len(backbones) == 1 and backbones[0].keras else code,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.head: Any = None
        self.head_parameter_count = 0
        for module in ("onnx", "onnxruntime", *self.imports):
            import_module(module)

    @classmethod
    def ignored_parameters(cls, settings: Mapping[str, Any]) -> set[str]:
        return super().ignored_parameters(settings) | list_disabled_options(settings, "tta", "logit_adjustment")

    @property
    def is_cheap_to_refit(self) -> bool:
        """Whether `fit` only trains a head on cached features, so that `--accuracy` may cross-validate it."""
        return self.scheme == "frozen" and self.precision != "int8"  # int8 is calibrated on the training images

    def fit(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        if self.scheme == "frozen":
            extractors = self.load_extractors(run)
        else:
            # Only the fields that all heads have, so that they share one fine-tuning.
            names = [field.name for field in fields(TransferSettings) if field.name not in ("weights", "precision")]
            settings: list[object] = [[getattr(self, name) for name in names], self.checkpoint, self.units]
            extractor, self.finetuned_head_weights = finetune_backbone(self, settings, train, val, run)
            extractors = [extractor]
        self.extractors = [extractor.to_precision(self.precision, train) for extractor in extractors]
        self.cache_locations: list[list[Any]] = []
        self.train_head(train, val, run)

    def features(self, images: Images) -> np.ndarray:
        outputs = [extractor(images) for extractor in self.extractors]
        return outputs[0] if len(outputs) == 1 else np.hstack(outputs)

    def extract_training_features(self, train: TrainingImages) -> tuple[np.ndarray, np.ndarray]:
        views = train.views(self.views)
        return self.features(views), views.labels

    def embed(self, images: Images) -> np.ndarray:
        return self.features(images)

    def predict_proba(self, images: Images) -> np.ndarray:
        return np.mean([self.head(self.features(copy)) for copy in list_augmented_copies(images, self.tta)], axis=0)

    def export_with_head(self, request: ExportRequest, head: Head) -> Exported:
        from .transfer_export import export_transfer

        if self.tta != "none":
            raise WastebenchError(
                f"A model with tta={self.tta} can't be exported, because an export runs its backbone once per image. "
                "Evaluate it without --param tta, and export that run."
            )
        return export_transfer(request, self.extractors, head, self.checkpoint, self.precision, self.pooled)

    def use_cache(self, cache: Cache) -> None:
        for extractor, location in zip(self.extractors, self.cache_locations, strict=False):
            extractor.location = CacheLocation.from_json(cache, *location)

    def parameter_count(self) -> int:
        """Counts the backbones' parameters, and the head's if it consists of dense layers."""
        return sum(extractor.metadata.parameters for extractor in self.extractors) + self.head_parameter_count

    def save(self, folder: Path) -> None:
        names = [f"backbone-{number}" for number, _ in enumerate(self.extractors, 1)]
        for name, extractor in zip(names, self.extractors, strict=True):
            link_backbone(extractor.directory, folder / name)
        self.head.save(folder)
        write_settings(
            folder,
            GRAPHS_FORMAT if self.tta == "none" else TTA_FORMAT,
            checkpoint=self.checkpoint,
            backbones=names,
            precision=self.precision,
            origins=[extractor.location.to_json() for extractor in self.extractors if extractor.location],
            head_parameters=self.head_parameter_count,
            tta=self.tta,
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        model, settings = cls.__new__(cls), read_settings(folder)  # skips __post_init__, which downloads weights
        model.checkpoint, model.precision = settings["checkpoint"], settings.get("precision", "fp32")
        model.head_parameter_count = settings.get("head_parameters", 0)
        names = settings.get("backbones", ["."])  # format 1 has one, in the head's directory
        model.extractors = [Extractor.from_saved_model(folder / name, model.precision, cls.pooled) for name in names]
        model.cache_locations = settings.get("origins", [])
        model.tta = settings.get("tta", "none")
        model.load_head(folder)
        return model


@dataclass(kw_only=True)
class Transfer(BackboneModel):
    """A head that is an ONNX graph subclasses it, adds its parameters as fields, and implements `fit_head`.

    Unless that returns dense layers, it also overrides the method that builds its graph.
    """

    logit_adjustment: Annotated[float, "divide the probabilities by the training class priors to this power"] = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.logit_adjustment <= MAX_LOGIT_ADJUSTMENT:
            raise WastebenchError(
                f"--param logit_adjustment must be in [0, {MAX_LOGIT_ADJUSTMENT}], not {self.logit_adjustment}."
            )
        super().__post_init__()

    @abstractmethod
    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights: ...

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        """Returns the class probabilities of the features `x`, given the `weights` from `fit_head`."""
        return apply_dense_layers(x, weights)

    @classmethod
    def _get_feature_shape(cls) -> tuple[None, ...]:
        return (None,) if cls.pooled else (None, None)

    def train_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        weights = self.fit_head(train, val, run)

        def build_adjusted_graph(x: Value, weights: HeadWeights) -> Value:
            class_sizes = np.maximum(np.bincount(train.labels), 1)
            factors = (class_sizes.min() / class_sizes) ** self.logit_adjustment
            return reweight_probabilities(self.build_graph(x, weights), factors)

        build_graph = build_adjusted_graph if self.logit_adjustment else self.build_graph
        self.head = Head.from_weights(build_graph, weights, self._get_feature_shape())
        layer_weights = (array for name, array in weights.items() if name.startswith(("kernel", "bias")))
        self.head_parameter_count = sum(array.size for array in layer_weights)

    def load_head(self, directory: Path) -> None:
        self.head = Head.load(directory, self.build_graph, self._get_feature_shape())

    def export(self, request: ExportRequest) -> Exported:
        return self.export_with_head(request, self.head)
