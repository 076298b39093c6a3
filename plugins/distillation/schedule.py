"""The students' training length. It imports no framework, so a caller can estimate a run's cost before it starts."""

import math

from ..training.epochs import get_epoch_count

BATCH_SIZE = 32
MIN_EPOCHS = 8


def get_min_steps(image_count: int) -> int:
    """Grows with the square root of `image_count`, so that a small set gets more epochs and fewer steps."""
    return round(24 * math.sqrt(image_count))


def get_step_count(image_count: int) -> int:
    """Returns the default number of steps for `image_count` training and unlabeled images."""
    epochs = get_epoch_count(image_count, BATCH_SIZE, get_min_steps(image_count), MIN_EPOCHS)
    return epochs * math.ceil(image_count / BATCH_SIZE)
