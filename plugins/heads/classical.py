"""Classical heads: linear probe, SVM, naive Bayes, k-nearest neighbours and random forest."""

from dataclasses import dataclass
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np

from wastebench import require_positive

from ..graphs.head import Head, HeadWeights
from .graph_operations import compute_squared_distances, fit_standardisation, standardise
from .transfer import Transfer

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

    from ..graphs.builder import Value

# Up to this many samples the SVM's kernel matrix fits in 2 GB, and matrix multiplication fills it faster than libsvm.
MAX_PRECOMPUTED_SAMPLES = 16_000
KERNEL_BLOCK_SIZE = 1024  # rows of the kernel matrix computed at a time

InverseRegularisation = Annotated[float, "inverse regularisation strength"]
IsBalanced = Annotated[bool, "weight classes inversely to their frequency"]


@dataclass(kw_only=True)
class Logistic(Transfer):
    """linear probe (logistic regression)"""

    C: InverseRegularisation = 1.0
    balanced: IsBalanced = False

    imports: ClassVar[tuple[str, ...]] = ("sklearn.linear_model",)

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        require_positive(self, "C")
        return fit_logistic(*self.extract_training_features(train), self.C, self.balanced, bool(run.shots))


def fit_logistic(
    features: np.ndarray,
    labels: np.ndarray,
    c: float,
    balanced: bool = False,
    is_few_shot: bool = False,
    sample_weight: np.ndarray | None = None,
) -> HeadWeights:
    from sklearn.linear_model import LogisticRegression

    scaling, x = fit_standardisation(features, is_few_shot)
    class_weight = "balanced" if balanced else None
    estimator = LogisticRegression(alpha=1 / c, class_weight=class_weight, max_iter=1000).fit(x, labels, sample_weight)
    kernel, bias = estimator.coef_.T, estimator.intercept_
    if len(estimator.classes_) == 2:  # scikit-learn then fits only the second class's logit
        kernel, bias = np.pad(kernel, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
    return scaling | {"kernel0": kernel, "bias0": bias}


@dataclass(kw_only=True)
class Svm(Transfer):
    """RBF support vector machine"""

    C: InverseRegularisation = 3.0  # the paper gives none; chosen on compostnet's validation images
    balanced: IsBalanced = False

    imports: ClassVar[tuple[str, ...]] = ("sklearn.svm", "scipy.optimize")

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        require_positive(self, "C")
        weights = fit_svm(*self.extract_training_features(train), self.C, self.balanced, bool(run.shots))
        return calibrate_svm(weights, self.features(val), val.labels)

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        return x.graph.Softmax(compute_svm_scores(x, weights) * weights["sharpness"])


def compute_svm_scores(x: Value, weights: HeadWeights) -> Value:
    """Returns every class's minimum one-vs-one margin, which is positive only for a class that wins all its pairs."""
    margins = _compute_rbf_kernel(standardise(x, weights), weights) @ weights["weights"] + weights["intercepts"]
    class_count = int(weights["classes"])
    pairs = np.array(list(combinations(range(class_count), 2)))
    pair_indices, is_second = np.transpose([np.nonzero(pairs == label) for label in range(class_count)], (1, 0, 2))
    return x.graph.ReduceMin(x.graph.Gather(margins, pair_indices, axis=1) * (1.0 - 2 * is_second), [2], keepdims=0)


def _compute_rbf_kernel(x: Value, weights: HeadWeights) -> Value:
    return x.graph.Exp(compute_squared_distances(x, weights["vectors"]) * -weights["gamma"])


def fit_svm(
    features: np.ndarray, labels: np.ndarray, c: float, balanced: bool = False, is_few_shot: bool = False
) -> HeadWeights:
    from sklearn.svm import SVC

    scaling, x = fit_standardisation(features, is_few_shot)
    gamma = np.asarray(1 / (x.shape[1] * (float(x.var()) or 1)))
    class_weight = "balanced" if balanced else None
    if len(x) <= MAX_PRECOMPUTED_SAMPLES:
        kernel, compute_rows = (
            np.empty((len(x), len(x))),
            Head.from_weights(_compute_rbf_kernel, {"vectors": x, "gamma": gamma}),
        )
        for start in range(0, len(x), KERNEL_BLOCK_SIZE):
            kernel[start : start + KERNEL_BLOCK_SIZE] = compute_rows(x[start : start + KERNEL_BLOCK_SIZE])
        estimator = SVC(C=c, class_weight=class_weight, kernel="precomputed").fit(kernel, labels)
    else:
        estimator = SVC(C=c, class_weight=class_weight, gamma=float(gamma), cache_size=1000).fit(x, labels)
    class_count = len(estimator.classes_)
    support_labels = labels[estimator.support_]
    coefficients = [
        estimator.dual_coef_[second - 1] * (support_labels == first)
        + estimator.dual_coef_[first] * (support_labels == second)
        for first, second in combinations(range(class_count), 2)
    ]
    sign = -1 if class_count == 2 else 1  # with two classes, scikit-learn's margin favours the second
    return scaling | {
        "vectors": x[estimator.support_],
        "weights": sign * np.transpose(coefficients),
        "intercepts": sign * estimator.intercept_,
        "gamma": gamma,
        "classes": np.asarray(class_count),
    }


def calibrate_svm(weights: HeadWeights, features: np.ndarray, labels: np.ndarray) -> HeadWeights:
    """Temperature scaling: adds the inverse temperature that minimises the log loss. It changes no predicted class."""
    scores = Head.from_weights(compute_svm_scores, weights)(features).astype(np.float64)
    return weights | {"sharpness": np.asarray(fit_inverse_temperature(scores, labels))}


def fit_inverse_temperature(scores: np.ndarray, labels: np.ndarray) -> float:
    from scipy.optimize import minimize_scalar
    from scipy.special import softmax

    def compute_loss(inverse_temperature: float) -> float:
        probabilities = softmax(scores * inverse_temperature, axis=1)
        return -np.log(probabilities[np.arange(len(labels)), labels] + 1e-12).mean()

    return minimize_scalar(compute_loss, bounds=(0.1, 10), method="bounded").x


@dataclass(kw_only=True)
class NaiveBayes(Transfer):
    """Gaussian naive Bayes"""

    imports: ClassVar[tuple[str, ...]] = ("sklearn.naive_bayes",)

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        return fit_naive_bayes(*self.extract_training_features(train))

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        graph, variances = x.graph, weights["variances"]
        deviations = graph.Unsqueeze(x, [1]) - weights["centres"]
        deviances = deviations * deviations / variances + np.log(variances)
        # A feature that was constant in training adds a huge term to every class, which would absorb the others.
        deviances -= graph.ReduceMin(deviances, [1])
        return graph.Softmax(graph.ReduceSum(deviances, [2], keepdims=0) * -0.5 + np.log(weights["priors"]))


def fit_naive_bayes(features: np.ndarray, labels: np.ndarray) -> HeadWeights:
    from sklearn.naive_bayes import GaussianNB

    estimator = GaussianNB().fit(features.astype(np.float64), labels)
    return {"centres": estimator.theta_, "variances": estimator.var_, "priors": estimator.class_prior_}


@dataclass(kw_only=True)
class Neighbours(Transfer):
    """k-nearest neighbours"""

    neighbours: Annotated[int, "number of neighbours that vote (k)"] = 5

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        require_positive(self, "neighbours")
        features, labels = self.extract_training_features(train)
        # With more neighbours than any class has samples, most votes would be ties.
        neighbour_count = min(self.neighbours, int(np.bincount(labels).max()))
        if neighbour_count < self.neighbours:
            run.note(f"Using neighbours={neighbour_count}, the largest class's sample count, not {self.neighbours}.")
        return fit_neighbours(features, labels, neighbour_count, bool(run.shots))

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        graph, labels = x.graph, weights["labels"]
        distances = compute_squared_distances(standardise(x, weights), weights["vectors"])
        _, nearest = graph.TopK(distances, [int(weights["neighbours"])], largest=0, outputs=2)
        return graph.mean(graph.Gather(np.eye(labels.max() + 1), graph.Gather(labels, nearest)), axis=1)


def fit_neighbours(
    features: np.ndarray, labels: np.ndarray, neighbour_count: int, is_few_shot: bool = False
) -> HeadWeights:
    scaling, x = fit_standardisation(features, is_few_shot)
    return scaling | {"vectors": x, "labels": labels, "neighbours": np.asarray(min(neighbour_count, len(x)))}


@dataclass(kw_only=True)
class Forest(Transfer):
    """random forest"""

    trees: Annotated[int, "number of trees in the forest"] = 100

    imports: ClassVar[tuple[str, ...]] = ("sklearn.ensemble",)

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        require_positive(self, "trees")
        return fit_forest(*self.extract_training_features(train), self.trees, self.seed)

    @staticmethod
    def build_graph(x: Value, weights: HeadWeights) -> Value:
        """Descends all trees in parallel, one level per step. A leaf's children are the leaf itself."""
        graph, is_leaf = x.graph, weights["feature"] < 0
        rounded = weights["threshold"].astype(np.float32)
        # Rounded down, so that a float32 feature is above it exactly when it is above scikit-learn's float64.
        threshold = graph.constant(np.where(rounded > weights["threshold"], np.nextafter(rounded, -np.inf), rounded))
        feature = graph.constant(np.maximum(weights["feature"], 0))
        node_indices = np.arange(len(is_leaf), dtype=np.int32)
        left, right = (graph.constant(np.where(is_leaf, node_indices, children)) for children in weights["children"].T)
        nodes = graph.Expand(weights["roots"].astype(np.int32), graph.Concat(graph.Shape(x, end=1), [1], axis=0))
        level = weights["roots"]
        while (inner_nodes := level[~is_leaf[level]]).size:
            values = graph.GatherElements(x, graph.Gather(feature, nodes), axis=1)
            is_above = graph.Greater(values, graph.Gather(threshold, nodes))
            nodes = graph.Where(is_above, graph.Gather(right, nodes), graph.Gather(left, nodes))
            level = weights["children"][inner_nodes].ravel()
        return graph.mean(graph.Gather(weights["shares"], nodes), axis=1)


def fit_forest(features: np.ndarray, labels: np.ndarray, tree_count: int, seed: int) -> HeadWeights:
    from sklearn.ensemble import RandomForestClassifier

    estimator = RandomForestClassifier(tree_count, n_jobs=-1, random_state=seed).fit(features, labels)
    trees = [member.tree_ for member in estimator.estimators_]
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    pairs = [np.column_stack([tree.children_left, tree.children_right]) for tree in trees]
    return {
        "roots": roots,
        "children": np.concatenate([pair + root for pair, root in zip(pairs, roots, strict=True)], dtype=np.int32),
        "feature": np.concatenate([tree.feature for tree in trees], dtype=np.int32),
        "threshold": np.concatenate([tree.threshold for tree in trees]),
        "shares": np.concatenate([tree.value[:, 0] for tree in trees], dtype=np.float32),
    }
