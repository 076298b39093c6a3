import math

import numpy as np
import pytest

from tests.helpers import make_manifest
from wastebench.metrics.bootstrap import Bootstrap, compute_interval


def test_the_interval_is_binomial_for_single_images_and_wider_for_groups():
    labels = np.arange(1000) // 500
    predicted = np.where(
        np.arange(1000) // 50 % 5, labels, 1 - labels
    )  # 80% accuracy, with errors in blocks of 50 frames
    widths = []
    for groups in (None, [index // 50 for index in range(1000)]):
        low, high = compute_interval(
            Bootstrap(make_manifest(map(str, labels), groups), "test").compute_replicates([predicted]).accuracy
        )
        assert low < 0.8 < high
        widths.append(high - low)
    assert widths[0] == pytest.approx(2 * 1.96 * math.sqrt(0.8 * 0.2 / 1000), rel=0.15)
    assert widths[1] > 5 * widths[0]


def test_a_rare_class_is_in_every_replicate():
    manifest = make_manifest(["common"] * 199 + ["rare"], [index // 10 for index in range(200)])
    assert Bootstrap(manifest, "test").support.min() >= 1
