"""Heads that use a backbone's text encoder: zero-shot, and a linear probe initialised from zero-shot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np

from wastebench import CodeVersion, WastebenchError, read_descriptions, require_positive

from .. import versions
from ..backbones.extractor import get_backbone_version
from ..graphs.head import HeadWeights
from .classical import IsBalanced
from .graph_operations import apply_dense_layers
from .transfer import Transfer, list_disabled_options

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

    from ..graphs.builder import Value

EMBEDDINGS_FILE = "vectors.npy"


@dataclass(kw_only=True)
class ZeroShot(Transfer):
    """zero-shot classifier (from class names or descriptions)"""

    descriptions: Annotated[Path | None, "CSV of class and description; if unset, the dataset's or class names"] = None
    prompt: Annotated[str, "prompt template, with {} for the description"] = "this is a photo of {}."

    reads_text: ClassVar[bool] = True
    needs_training: ClassVar[bool] = False
    imports: ClassVar[tuple[str, ...]] = ()
    code: ClassVar[CodeVersion] = versions.TEXT_HEADS

    def __post_init__(self) -> None:
        if self.scheme != "frozen":
            raise WastebenchError(
                f"scheme={self.scheme!r} is not supported for text heads: image and text embeddings must stay aligned. "
                "Use scheme='frozen'."
            )
        if "{}" not in self.prompt:
            raise WastebenchError(f"--param prompt must contain {{}} for the description, but is {self.prompt!r}.")
        super().__post_init__()

    @classmethod
    def ignored_parameters(cls, settings: Mapping[str, Any]) -> set[str]:
        return super().ignored_parameters(settings) | {"views", "logit_adjustment"}

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        return {"kernel0": self.compute_class_embeddings(run)[0].T, "bias0": np.zeros(len(run.class_names))}

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        if (membership := weights.get("membership")) is None:
            squared_norms = x.graph.ReduceSum(x * x, [1])
        else:  # each backbone's features are normalised separately
            squared_norms = (x * x) @ membership @ membership.T
        return apply_dense_layers(x / x.graph.Sqrt(squared_norms), weights)

    def compute_class_embeddings(self, run: Run) -> dict[int, np.ndarray]:
        """Returns the class embeddings of each backbone that has a text encoder, by the backbone's index."""
        descriptions = self._resolve_descriptions(run)
        prompts = [[self.prompt.replace("{}", text.rstrip(".")) for text in texts] for texts in descriptions]
        return {
            index: self._embed_prompts(index, prompts, run)
            for index, backbone in enumerate(self.backbones)
            if backbone.text
        }

    def _embed_prompts(self, backbone_index: int, prompts: list[list[str]], run: Run) -> np.ndarray:
        """Returns each class's mean prompt embedding, scaled so that normalised features times it give a logit."""
        backbone, weights_directory = self.backbones[backbone_index], self.weight_directories[backbone_index]

        def write_embeddings(directory: Path) -> None:
            assert backbone.text
            np.save(directory / EMBEDDINGS_FILE, backbone.text(weights_directory, list(chain.from_iterable(prompts))))

        key: list[object] = [f"{backbone.name} text", self.checkpoint.split(" + ")[backbone_index], prompts]
        directory = run.cache.folder(key, write_embeddings, get_backbone_version(backbone), trained=False)
        embeddings = np.load(directory / EMBEDDINGS_FILE)
        class_offsets = np.cumsum([len(class_prompts) for class_prompts in prompts])[:-1]
        means = [rows.mean(axis=0) for rows in np.split(embeddings, class_offsets)]
        return _normalise_rows(np.array(means)) * np.linalg.norm(embeddings, axis=1).mean()

    def _resolve_descriptions(self, run: Run) -> list[Sequence[str]]:
        from_file = read_descriptions(self.descriptions, run.class_names) if self.descriptions else {}
        descriptions = {**run.class_descriptions, **from_file}
        undescribed = [name for name in run.class_names if name not in descriptions]
        sources = {
            f"the descriptions in {self.descriptions}": list(from_file),
            "the dataset's descriptions": [name for name in run.class_descriptions if name not in from_file],
            "the class names": undescribed,
        }
        used = [
            source if len(names) == len(run.class_names) else f"{source} for {', '.join(names)}"
            for source, names in sources.items()
            if names
        ]
        advice = (
            " For better prompts, pass --param descriptions=FILE, a CSV of class and description."
            if undescribed
            else ""
        )
        run.note(f"{self.backbone}'s text prompts use {'; '.join(used)}.{advice}")
        return [descriptions.get(name) or [name.replace("_", " ")] for name in run.class_names]


@dataclass(kw_only=True)
class Guided(ZeroShot):
    """linear probe with a zero-shot prior"""

    C: Annotated[float, "inverse strength of the regularisation towards the zero-shot weights"] = 10.0
    prior: Annotated[float, "factor on the zero-shot logits that form the prior"] = 0.5
    balanced: IsBalanced = False

    needs_training: ClassVar[bool] = True
    imports: ClassVar[tuple[str, ...]] = ("scipy.optimize",)

    @classmethod
    def ignored_parameters(cls, settings: Mapping[str, Any]) -> set[str]:
        return Transfer.ignored_parameters(settings) | list_disabled_options(settings, "balanced")

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        require_positive(self, "C", "prior")
        embeddings = self.compute_class_embeddings(run)
        features, labels = self.extract_training_features(train)
        dimensions = [extractor(train.take([0])).shape[1] for extractor in self.extractors]
        # The prior averages the zero-shot logits of the backbones that have a text encoder.
        prior_kernels = [
            self.prior / len(embeddings) * embeddings[index].T
            if index in embeddings
            else np.zeros((dimension, len(run.class_names)), np.float32)
            for index, dimension in enumerate(dimensions)
        ]
        return fit_guided(features, labels, np.vstack(prior_kernels), self.C, self.balanced, dimensions)


def fit_guided(
    features: np.ndarray,
    labels: np.ndarray,
    prior_kernel: np.ndarray,
    c: float,
    balanced: bool = False,
    dimensions: Sequence[int] = (),
) -> HeadWeights:
    """Fits logistic regression on L2-normalised features, with an L2 penalty towards `prior_kernel` instead of zero.

    `dimensions` gives each backbone's number of columns in `features`, if there are several backbones.
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    x = np.hstack([_normalise_rows(block) for block in np.hsplit(features, np.cumsum(dimensions[:-1], dtype=int))])
    class_count, class_sizes = prior_kernel.shape[1], np.bincount(labels)
    sample_weights = len(x) / np.count_nonzero(class_sizes) / class_sizes[labels, None] if balanced else 1.0
    prior_logits, targets = x @ prior_kernel, np.eye(class_count)[labels] * sample_weights

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        delta, bias = np.split(flat.reshape(-1, class_count), [-1])
        log_probabilities = log_softmax(prior_logits + x @ delta.astype(x.dtype) + bias, axis=1)
        errors = np.exp(log_probabilities) * sample_weights - targets
        gradient = np.vstack([x.T @ errors.astype(x.dtype) + delta / c, errors.sum(axis=0)])
        total = np.square(delta).sum() / (2 * c) - (targets * log_probabilities).sum()
        return total / len(x), gradient.ravel() / len(x)

    initial = np.zeros(prior_kernel.size + class_count)
    solution = minimize(compute_loss, initial, jac=True, method="L-BFGS-B", options={"gtol": 1e-6})
    delta, (bias,) = np.split(solution.x.reshape(-1, class_count), [-1])
    weights = {"kernel0": prior_kernel + delta, "bias0": bias}
    if len(dimensions) > 1:
        weights["membership"] = np.repeat(np.eye(len(dimensions)), dimensions, axis=0)
    return weights


def _normalise_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
