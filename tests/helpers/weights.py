"""Pretrained weights for tests that are marked `network`."""

from tests.helpers import skip_unless_ci
from wastebench import WastebenchError
from wastebench_plugins.backbones.checkpoints import locate_weights


def get_weights_or_skip(backbone):
    """Returns the directory of `backbone`'s weights. Outside CI, a failed download skips the test."""
    try:
        return locate_weights(backbone)
    except WastebenchError as error:
        skip_unless_ci(error)
