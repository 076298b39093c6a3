"""`make_probe`: a model from a backbone and any scikit-learn classifier."""

from collections.abc import Sequence
from typing import Any

from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import HeadSpec, ModelSpec
from ..utils.errors import WastebenchError


def make_probe(backbone: str | Sequence[str], estimator: Any, *, name: str = "") -> ModelSpec:
    """Return a model for `evaluate` that fits `estimator` on the cached features of `backbone`, or of several.

    `estimator` is a classifier, its class, or a function that builds one. The model is called BACKBONE-NAME. Without
    `name`, NAME is the estimator's class, and the entry's label shows the parameters that differ from their defaults.
    """
    names = backbone.split("+") if isinstance(backbone, str) else backbone
    if not (isinstance(names, list | tuple) and names and all(isinstance(member, str) for member in names)):
        raise WastebenchError(f"backbone must be a name, such as 'mobilenetv2', or a list of names, not {backbone!r}.")
    manager = get_plugin_manager()
    head = manager.complete_head(HeadSpec(name, estimator))
    if provider := manager.get_provider(HeadSpec, head.name):
        raise WastebenchError(f"{provider} already has a head called {head.name!r}. Pass another name=.")
    return manager.combine(names, head)
