"""Any scikit-learn classifier as a head: implements `make_probe`, and a `HeadSpec` without `over`."""

import inspect
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wastebench import BackboneSpec, HeadSpec, ModelSpec, WastebenchError

from .estimator_head import EstimatorHead
from .estimator_parameters import (
    describe_parameters,
    get_classifier,
    get_deep_params,
    is_random_state,
    split_name_and_params,
)
from .transfer import ONEDNN_ENVIRONMENT, BackboneModel

if TYPE_CHECKING:
    from wastebench import Exported, ExportRequest, Images, LabelledImages, Run, TrainingImages

SETTING_NAMES = frozenset(field.name for field in fields(BackboneModel))
RESERVED_NAMES = SETTING_NAMES | {"estimator"}
PREFIX = "head__"  # for an estimator's parameter that has a reserved name


class EstimatorProbe(BackboneModel):
    """`adapt_estimator` subclasses it to declare an estimator's parameters."""

    head: EstimatorHead

    def __init__(self, estimator: Any, **keywords: Any) -> None:
        from sklearn.base import clone

        super().__init__(**{name: value for name, value in keywords.items() if name in SETTING_NAMES})
        params = {name.removeprefix(PREFIX): value for name, value in keywords.items() if name not in SETTING_NAMES}
        if inspect.isfunction(estimator):
            self.estimator = _require_classifier(estimator(**params))
        else:
            self.estimator = clone(estimator, safe=False)
            if params:
                self.estimator.set_params(**params)

    def train_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> None:
        for name, value in get_deep_params(self.estimator).items():
            if is_random_state(name):
                if value is not None:
                    run.note(f"The run's seed, {self.seed}, replaces the estimator's {name}={value}.")
                self.estimator.set_params(**{name: self.seed})
        features, labels = self.extract_training_features(train)
        self.estimator.fit(features, labels)
        head = EstimatorHead(self.estimator, np.unique(labels), len(run.class_names))
        head.calibrate(self.features(val), val.labels)
        if self.tta != "none" and not head.has_probabilities:
            raise WastebenchError(f"tta={self.tta} averages probabilities, and this estimator has none. Omit tta.")
        self._set_head(head)
        classifier = get_classifier(self.estimator)
        self.head_parameter_count = sum(np.size(getattr(classifier, name, ())) for name in ("coef_", "intercept_"))

    def load_head(self, directory: Path) -> None:
        self._set_head(EstimatorHead.load(directory))

    def _set_head(self, head: EstimatorHead) -> None:
        self.head = head
        if not head.has_probabilities:
            vars(self)["predict_proba"] = None  # the harness then calls `predict`

    def predict(self, images: Images) -> np.ndarray:
        return np.asarray(self.head.estimator.predict(self.features(images))).astype(int)

    def export(self, request: ExportRequest) -> Exported:
        from .estimator_export import convert_estimator

        return self.export_with_head(request, convert_estimator(self.head, self.features(request.calibration)))


def _require_classifier(estimator: Any) -> Any:
    has_methods = hasattr(estimator, "fit") and (hasattr(estimator, "predict") or hasattr(estimator, "predict_proba"))
    tags = estimator.__sklearn_tags__() if hasattr(estimator, "__sklearn_tags__") else None
    if not has_methods or (tags and tags.estimator_type not in ("classifier", None)):
        raise WastebenchError(
            f"estimator must be a scikit-learn classifier, with fit and predict, not {type(estimator).__name__}."
        )
    return estimator


def adapt_estimator(head: HeadSpec) -> HeadSpec:
    """Returns the complete spec of `head`, whose `cls` is a classifier, its class, or a function that builds one."""
    estimator, name = head.cls, head.name
    params: dict[str, Any] = {}
    if isinstance(estimator, type):
        estimator = estimator(**head.preset)
    elif head.preset:
        raise WastebenchError(f"The head {name} has a preset, which needs an estimator's class, not {estimator!r}.")
    if inspect.isfunction(estimator):
        name = name or estimator.__name__.strip("<>_")
    else:
        from sklearn.base import clone

        estimator = clone(_require_classifier(estimator), safe=False)
        if not name:  # the entry's label must then tell two instances of one class apart
            name, params = split_name_and_params(estimator)
    description = head.description or name
    cls = _declare_parameters(describe_parameters(estimator), description)

    def over(model_name: str, backbones: Sequence[BackboneSpec]) -> ModelSpec:
        spec = cls.over(model_name, backbones)
        return replace(
            spec,
            preset={**spec.preset, "estimator": estimator},
            code_url=head.code_url,
            params={_get_param_name(key): value for key, value in params.items()},
        )

    return HeadSpec(name, cls, description, over=over, environment={**ONEDNN_ENVIRONMENT, **head.environment})


def _get_param_name(name: str) -> str:
    return PREFIX + name if name in RESERVED_NAMES else name


def _declare_parameters(parameters: Sequence[inspect.Parameter], description: str) -> type[EstimatorProbe]:
    """Returns a subclass with `parameters` in its signature. It holds no bytecode, so any Python can unpickle it."""
    keywords = [keyword.replace(name=_get_param_name(keyword.name)) for keyword in parameters]
    settings = inspect.signature(BackboneModel).parameters.values()
    namespace = {
        "__module__": __name__,
        "__doc__": description,
        "__annotations__": {keyword.name: keyword.annotation for keyword in keywords},
        "__signature__": inspect.Signature(
            [keyword.replace(annotation=keyword.empty) for keyword in (*settings, *keywords)]
        ),
    }
    return type("Probe", (EstimatorProbe,), namespace)
