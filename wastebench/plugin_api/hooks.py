"""The hooks that a plugin may implement, in a module named by a `wastebench` entry point."""

from collections.abc import Iterable

import pluggy

from .candidates import CandidateSpec, SearchTask
from .specs import AugmentationSpec, BackboneSpec, DatasetSpec, HeadSpec, ModelSpec, SuiteSpec

hookspec = pluggy.HookspecMarker("wastebench")
hookimpl = pluggy.HookimplMarker("wastebench")


@hookspec
def wastebench_models() -> Iterable[ModelSpec]:
    """Models for `--model`. Import frameworks when a model is built, not here."""
    return ()


@hookspec
def wastebench_backbones() -> Iterable[BackboneSpec]:
    """Pretrained feature extractors. Each combines with every head, as `--model BACKBONE-HEAD`."""
    return ()


@hookspec(firstresult=True)
def wastebench_backbone_named(name: str) -> BackboneSpec | None:
    """Resolve a backbone that isn't listed, such as one on a model hub. Return None for an unknown `name`."""


@hookspec
def wastebench_heads() -> Iterable[HeadSpec]:
    """Classifiers that train on any backbone's features."""
    return ()


@hookspec(firstresult=True)
def wastebench_estimator_head(head: HeadSpec) -> HeadSpec | None:
    """Complete a head that has no `over`, naming it if its name is empty. The built-in plugin implements this."""


@hookspec
def wastebench_augmentations() -> Iterable[AugmentationSpec]:
    """Augmentations for `--augment`."""
    return ()


@hookspec
def wastebench_datasets() -> Iterable[DatasetSpec]:
    """Datasets for `--dataset`."""
    return ()


@hookspec
def wastebench_suites() -> Iterable[SuiteSpec]:
    """Grids for `wastebench suite`."""
    return ()


@hookspec
def wastebench_candidates(task: SearchTask) -> Iterable[CandidateSpec]:
    """Entries that `wastebench train` tries, with their expected costs on `task`."""
    return ()
