"""The compression of the training embeddings that out-of-distribution detection compares with."""

import numpy as np
import pytest

from wastebench.inference.abstention import MAX_REFERENCE_BYTES, compress_references, compute_nearest_distances


@pytest.mark.parametrize(("image_count", "dimension"), [(5, 3), (300, 1280), (40, 25088)])
def test_references_are_bounded_and_separate_foreign_embeddings(image_count, dimension):
    rng = np.random.default_rng(0)
    centres = np.linalg.qr(rng.normal(size=(dimension, 3)))[0].T

    def sample(centre_indices):
        return centres[centre_indices] + 0.1 * rng.normal(size=(len(centre_indices), dimension)) / dimension**0.5

    references = compress_references(training := sample(np.arange(image_count) % 2))
    assert references.nbytes <= MAX_REFERENCE_BYTES
    np.testing.assert_array_equal(references, compress_references(training))
    assert compute_nearest_distances(sample([0, 1] * 10), references).max() < 0.1
    assert compute_nearest_distances(sample([2] * 10), references).min() > 0.5
