"""The 25 MB student: a linear head on a frozen int8 backbone, fitted to the teacher's soft labels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from wastebench import require_positive

from ..graphs.head import HeadWeights
from ..heads.classical import InverseRegularisation, fit_logistic
from ..heads.transfer import Transfer
from .teacher import DEFAULT_TEACHER, Confidence, Teacher, create_transfer_set, validate_confidence

if TYPE_CHECKING:
    from wastebench import LabelledImages, Run, TrainingImages

MIN_SOFT_LABEL = 0.01  # smaller ones are dropped, which bounds the copies of an image


@dataclass(kw_only=True)
class DistilledProbe(Transfer):
    teacher: Teacher = DEFAULT_TEACHER
    confidence: Confidence = 0.95
    C: InverseRegularisation = 0.02

    imports: ClassVar[tuple[str, ...]] = ("sklearn.linear_model",)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "C")
        validate_confidence(self.confidence)

    def fit_head(self, train: TrainingImages, val: LabelledImages, run: Run) -> HeadWeights:
        transfer_set = create_transfer_set(train.views(self.views), self.confidence, run)
        self.checkpoint = transfer_set.describe_checkpoints(self.checkpoint)
        features = np.concatenate([self.features(images) for images in transfer_set.sources])
        # Cross-entropy with a soft label equals that of one weighted copy of the image per class.
        rows, classes = np.nonzero(transfer_set.soft_labels >= MIN_SOFT_LABEL)
        return fit_logistic(
            features[rows],
            classes,
            self.C,
            is_few_shot=bool(run.shots),
            sample_weight=transfer_set.soft_labels[rows, classes],
        )
