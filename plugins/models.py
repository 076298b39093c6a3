"""Registers the built-in models, backbones and heads."""

from wastebench import BackboneSpec, CodeVersion, HeadSpec, ModelSpec, hookimpl

from . import versions
from .backbones.builtin import BACKBONES, MOBILENET_V2
from .backbones.hub import find_hub_backbone
from .baselines import ColourForest, Majority, RandomGuess
from .distillation import list_students
from .heads.classical import Forest, Logistic, NaiveBayes, Neighbours, Svm
from .heads.estimator import adapt_estimator
from .heads.neural import Attention, Dense, Neural
from .heads.text import Guided, ZeroShot
from .heads.transfer import ONEDNN_ENVIRONMENT, Transfer
from .networks.scratch import AlexNet, SimpleCnn, SmallCnn
from .networks.tiny import TinyMobileNet

HEADS: dict[str, type[Transfer]] = {
    "lr": Logistic,
    "svm": Svm,
    "knn": Neighbours,
    "rf": Forest,
    "nb": NaiveBayes,
    "nn": Neural,
    "dense": Dense,
    "attention": Attention,
    "zeroshot": ZeroShot,
    "guided": Guided,
}


@hookimpl
def wastebench_models() -> list[ModelSpec]:
    definitions: list[tuple[str, type, str, CodeVersion]] = [
        ("random", RandomGuess, "uniform random probabilities", versions.BASELINES),
        ("majority", Majority, "majority class of the training set", versions.BASELINES),
        ("colour-rf", ColourForest, "random forest on colour and texture features", versions.COLOUR),
        ("simple-cnn", SimpleCnn, "Marin et al.'s CNN, trained from scratch", versions.NETWORKS),
        ("alexnet", AlexNet, "Patrizi et al.'s AlexNet, trained from scratch", versions.NETWORKS),
        ("small-cnn", SmallCnn, "Nnamoko et al.'s CNN, trained from scratch", versions.NETWORKS),
    ]
    from_scratch = [
        ModelSpec(name, cls, description, pretraining="none", environment=ONEDNN_ENVIRONMENT, code=code)
        for name, cls, description, code in definitions
    ]
    tiny = ModelSpec(
        "tiny-mobilenet",
        TinyMobileNet,
        "MobileNetV2's first 12 blocks, fine-tuned; under 1.08 MB",
        pretraining=MOBILENET_V2.pretraining,
        environment=ONEDNN_ENVIRONMENT,
        code=versions.NETWORKS | versions.KERAS_ARCHITECTURES,
    )
    return [*from_scratch, tiny, *list_students()]


@hookimpl
def wastebench_backbones() -> list[BackboneSpec]:
    return list(BACKBONES.values())


@hookimpl
def wastebench_backbone_named(name: str) -> BackboneSpec | None:
    return find_hub_backbone(name)


@hookimpl
def wastebench_heads() -> list[HeadSpec]:
    return [
        HeadSpec(name, cls, cls.__doc__ or "", over=cls.over, environment=ONEDNN_ENVIRONMENT)
        for name, cls in HEADS.items()
    ]


@hookimpl
def wastebench_estimator_head(head: HeadSpec) -> HeadSpec:
    return adapt_estimator(head)
