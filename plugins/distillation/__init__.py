"""Small models that are trained on the predictions of a larger one."""

from functools import partial

from wastebench import ModelSpec

from .. import versions
from ..backbones.builtin import DINOV2, MOBILENET_V2
from ..backbones.extractor import get_backbone_version
from ..heads.transfer import ONEDNN_ENVIRONMENT
from .network import DistilledNetwork
from .probe import DistilledProbe


def list_students() -> list[ModelSpec]:
    define_student = partial(ModelSpec, environment=ONEDNN_ENVIRONMENT, reads_unlabeled=True)
    define_network = partial(
        define_student,
        cls=DistilledNetwork,
        pretraining=MOBILENET_V2.pretraining,
        code=versions.DISTILLATION | versions.TRAINING | versions.KERAS_ARCHITECTURES,
    )
    return [
        define_network(
            "distilled-1mb",
            description="MobileNetV2's first 13 blocks, distilled from a teacher",
            preset={"output_layer": "block_13_expand_relu"},
        ),
        define_network(
            "distilled-5mb", description="MobileNetV2, distilled from a teacher", preset={"output_layer": "out_relu"}
        ),
        define_student(
            "distilled-25mb",
            DistilledProbe,
            "a linear head on DINOv2-small in int8, distilled from a teacher",
            {"backbone": DINOV2.name, "precision": "int8", "scheme": "frozen"},
            pretraining=DINOV2.pretraining,
            code=versions.DISTILLATION | DistilledProbe.code | versions.INT8 | get_backbone_version(DINOV2),
        ),
    ]
