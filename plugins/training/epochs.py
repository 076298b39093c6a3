"""Derives a number of epochs from the size of the training set, without importing a framework."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wastebench import Run


def get_epoch_count(image_count: int, batch_size: int, min_steps: int, min_epochs: int) -> int:
    """Returns the fewest epochs, at least `min_epochs`, that take `min_steps` steps."""
    return max(min_epochs, math.ceil(min_steps / math.ceil(image_count / batch_size)))


def choose_epochs(image_count: int, batch_size: int, min_steps: int, min_epochs: int, run: Run) -> int:
    """Returns `get_epoch_count`, and reports it to the user."""
    epochs = get_epoch_count(image_count, batch_size, min_steps, min_epochs)
    run.note(f"Training for {epochs:,} epochs on {image_count:,} images (--param epochs overrides this)")
    return epochs
