"""The teacher's soft labels for the training images and the unlabeled ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import numpy as np

from wastebench import EntryLabel, WastebenchError

if TYPE_CHECKING:
    from wastebench import Images, LabelledImages, Run

MIN_PROBABILITY = 1e-30  # a teacher may return zeros, whose logarithm is infinite
TEMPERATURES = np.geomspace(0.05, 1000, 200)
LABEL_WEIGHT = 0.5  # of a training image's label, against the teacher's prediction

DEFAULT_TEACHER = EntryLabel("siglip2-guided")
Teacher = Annotated[EntryLabel, "the entry that predicts the soft labels, as 'MODEL [NAME=VALUE ...] [+AUGMENTATION]'"]
Confidence = Annotated[float, "sets the temperature: the soft labels' mean top probability, from 0 (uniform) to 1"]


@dataclass(frozen=True)
class TransferSet:
    """The images that a student is trained on."""

    sources: Sequence[Images]
    soft_labels: np.ndarray  # one row per image, in the order of `sources`
    teacher_checkpoint: str | None

    def describe_checkpoints(self, student_checkpoint: str) -> str:
        return (
            f"{student_checkpoint}; teacher: {self.teacher_checkpoint}"
            if self.teacher_checkpoint
            else student_checkpoint
        )


def validate_confidence(confidence: float) -> None:
    if not 0 < confidence <= 1:
        raise WastebenchError(f"--param confidence must be above 0 and at most 1, not {confidence}.")


def create_transfer_set(train: LabelledImages, confidence: float, run: Run) -> TransferSet:
    """Trains the entry in the model's parameter `teacher`, and labels `train` and `run.unlabeled` with it."""
    teacher = run.train_entry("teacher")
    sources = [images for images in (train, run.unlabeled) if len(images)]
    soft_labels = soften_probabilities(
        np.concatenate([teacher.predict_proba(images) for images in sources]), confidence
    )
    soft_labels[: len(train)] *= 1 - LABEL_WEIGHT
    soft_labels[np.arange(len(train)), train.labels] += LABEL_WEIGHT
    return TransferSet(sources, soft_labels, teacher.checkpoint)


def soften_probabilities(probabilities: np.ndarray, confidence: float) -> np.ndarray:
    """Applies the temperature at which the mean top probability is `confidence` of the way from uniform to 1.

    A fixed temperature would suit only one teacher, since their logits differ in scale.
    """
    logits = np.log(np.maximum(probabilities, MIN_PROBABILITY), dtype=np.float32)
    logits -= logits.max(axis=1, keepdims=True)
    target = confidence + (1 - confidence) / logits.shape[1]
    for temperature in TEMPERATURES.tolist():
        softened = np.exp(logits / temperature)
        softened /= softened.sum(axis=1, keepdims=True)
        if softened.max(axis=1).mean() <= target:
            break
    return softened
