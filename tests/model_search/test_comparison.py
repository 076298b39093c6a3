import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench.model_search.comparison import Comparison


def parse_correct(*texts):
    return [np.array([character == "1" for character in text]) for text in texts]


def test_candidates_are_compared_on_the_same_images():
    # The second has the higher accuracy, but only because its images are easy.
    assert Comparison(parse_correct("11110000", "1110"), np.arange(8)).best_index == 0
    assert Comparison(parse_correct("10001111", "1100"), np.arange(8)).best_index == 1
    # The challenger meets only the best on all images, not whichever is luckiest on its own.
    assert Comparison(parse_correct("11100000", "10001111", "1100"), np.arange(8)).best_index == 2


def test_a_tie_goes_to_the_candidate_with_more_images():
    assert Comparison(parse_correct("10", "0100"), np.arange(4)).best_index == 1


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(1, 5))
def test_a_single_candidate_needs_no_correction(correct, group_size):
    estimate = Comparison([np.array(correct)], np.arange(len(correct)) // group_size).estimate_accuracy()
    assert estimate.value == pytest.approx(np.mean(correct))
    assert 0 <= estimate.interval[0] <= estimate.value <= estimate.interval[1] <= 1
    assert estimate.interval[0] < estimate.interval[1]


@pytest.mark.parametrize("lengths", [[100] * 20, [100] * 10 + [40] * 10])
def test_the_best_of_equal_candidates_is_not_optimistically_biased(lengths):
    rng, uncorrected, estimates = np.random.default_rng(0), [], []
    for _ in range(60):
        correct = [rng.random(length) < 0.6 for length in lengths]
        comparison = Comparison(correct, np.arange(100))
        uncorrected.append(correct[comparison.best_index].mean())
        estimates.append(comparison.estimate_accuracy())
    assert np.mean(uncorrected) > 0.68
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.6, abs=0.02)
    assert np.mean([low <= 0.6 <= high for low, high in (estimate.interval for estimate in estimates)]) >= 0.9


def test_correlated_errors_widen_the_interval():
    correct = [np.repeat(np.arange(20) % 4 > 0, 10)]
    independent, grouped = (Comparison(correct, np.arange(200) // size).estimate_accuracy() for size in (1, 10))
    assert np.ptp(grouped.interval) > 2.5 * np.ptp(independent.interval)


def test_a_difference_is_paired():
    difference = Comparison(parse_correct("1110" * 25, "1100" * 50), np.arange(200)).estimate_difference(0, 1)
    assert (difference.value, difference.image_count) == (0.25, 100)
    assert difference.interval == pytest.approx((0.17, 0.34), abs=0.02)
