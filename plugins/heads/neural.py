"""Neural heads: the papers' multilayer perceptrons, and attention pooling."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np

from wastebench import CodeVersion, WastebenchError, require_positive

from .. import versions
from ..graphs.head import HeadWeights
from .fine_tuning import train_dense_head
from .graph_operations import standardise
from .transfer import Transfer

if TYPE_CHECKING:
    from wastebench import Images, LabelledImages, Run, TrainingImages

    from ..graphs.builder import Value

STANDARDISATION_SAMPLE_SIZE = 256  # the number of images from which the patches' mean and variance are estimated


@dataclass(kw_only=True)
class Neural(Transfer):
    """Marin et al.'s MLP (256 and 128 units)"""

    is_neural: ClassVar[bool] = True
    imports: ClassVar[tuple[str, ...]] = ("keras",)
    code: ClassVar[CodeVersion] = versions.NEURAL_HEADS

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        from ..training.perceptron import get_dense_weights

        if self.scheme != "frozen":
            return self.finetuned_head_weights
        return get_dense_weights(train_dense_head(self, self.features, train, val, run))


@dataclass(kw_only=True)
class Dense(Neural):
    """Patrizi et al.'s MLP (1,024 units)"""

    views: int = 1
    epochs: int = 80
    batch_size: int = 32
    learning_rate: float | None = 1e-3

    units: ClassVar[tuple[int, ...]] = (1024,)
    batch_norm: ClassVar[bool] = False


@dataclass(kw_only=True)
class Attention(Transfer):
    """attentive probe (attention pooling of patches)"""

    views: int = 1
    epochs: int = 10
    batch_size: int = 32
    learning_rate: float | None = 1e-3
    queries: Annotated[int, "number of attention queries"] = 1
    hidden: Annotated[int, "hidden units of the network that scores patches"] = 64
    dropout: Annotated[float, "dropout rate of the pooled features"] = 0.5

    pooled: ClassVar[bool] = False
    is_neural: ClassVar[bool] = True
    imports: ClassVar[tuple[str, ...]] = ("keras",)
    code: ClassVar[CodeVersion] = versions.NEURAL_HEADS

    def __post_init__(self) -> None:
        require_positive(self, "queries", "hidden")
        if not 0 <= self.dropout < 1:
            raise WastebenchError(f"--param dropout must be in [0, 1), not {self.dropout}.")
        if self.scheme != "frozen":
            raise WastebenchError(
                f"scheme={self.scheme!r} is not supported for the attention head. Use scheme='frozen'."
            )
        super().__post_init__()

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        from ..training.loop import Schedule, reset_random_state
        from ..training.perceptron import train_on_features

        patches, validation = self.features(train.views(self.views)), (self.features(val), val.labels)
        reset_random_state(self.seed)
        head = build_attention_head(patches, self.hidden, self.queries, self.dropout, len(run.class_names))
        schedule = Schedule(self.epochs, self.batch_size, self.learning_rates[0], keep=self.keep, anneal=True)
        train_on_features(head, (patches, train.labels), validation, schedule, self.seed, run)
        return get_attention_weights(head)

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        graph, x = x.graph, standardise(x, weights)
        scores = graph.Relu(x @ weights["kernel_hidden"] + weights["bias_hidden"]) @ weights["kernel_scores"]
        pooled = graph.Softmax(graph.Transpose(scores, perm=[0, 2, 1])) @ x
        return graph.Softmax(graph.Flatten(pooled) @ weights["kernel_classes"] + weights["bias_classes"])

    def embed(self, images: Images) -> np.ndarray:
        return self.features(images).mean(axis=1, dtype=np.float32)


def build_attention_head(patches: np.ndarray, hidden: int, queries: int, dropout: float, classes: int) -> Any:
    """Returns the untrained Keras head. `patches` holds the training features, as (images, patches, channels)."""
    import keras
    from keras import layers

    sample = patches[:: max(1, len(patches) // STANDARDISATION_SAMPLE_SIZE)].astype(np.float32)
    inputs = keras.Input(patches.shape[1:])
    scaling = layers.Normalization(
        mean=sample.mean(axis=(0, 1)), variance=sample.var(axis=(0, 1)) + 1e-6, name="scaling"
    )
    x = scaling(inputs)
    scores = layers.Dense(queries, use_bias=False, name="scores")(layers.Dense(hidden, "relu", name="hidden")(x))
    pooled = keras.ops.einsum("bpq,bpc->bqc", keras.ops.softmax(scores, axis=1), x)
    features = layers.Dropout(dropout)(layers.Flatten()(pooled))
    return keras.Model(inputs, layers.Dense(classes, "softmax", kernel_initializer="zeros", name="classes")(features))


def get_attention_weights(head: Any) -> HeadWeights:
    scaling = head.get_layer("scaling")
    weights = {"mean": np.ravel(scaling.mean), "scale": np.sqrt(np.ravel(scaling.variance))}
    for name in ("hidden", "scores", "classes"):
        weights |= dict(zip((f"kernel_{name}", f"bias_{name}"), head.get_layer(name).get_weights(), strict=False))
    return weights
