"""Threshold selection, on simulated predictions whose true selective accuracy is known."""

import re

import numpy as np
import pytest
from scipy.stats import binomtest

from wastebench import WastebenchError
from wastebench.inference.abstention import (
    OUT_OF_FOLD,
    AbstentionRule,
    CalibrationData,
    SplitPredictions,
    format_outcome,
)
from wastebench.metrics.selective_accuracy import ThresholdSearch

TARGET, SAMPLE_COUNT = 0.95, 100
# The error rate by confidence. The flat one is the worst case for the search: every threshold just misses TARGET.
ERROR_RATES = {
    "flat": lambda confidence: np.full_like(confidence, 0.052),
    "steep": lambda confidence: 0.5 * (1 - confidence) ** 3,
}


def simulate_predictions(rng, error_rate, group_count, mean_size=1, correlation=0):
    groups = np.repeat(np.arange(group_count), rng.geometric(1 / mean_size, group_count))
    follows_group = rng.random(len(groups)) < correlation**0.5
    confidence, noise = np.where(follows_group, rng.random((2, group_count))[:, groups], rng.random((2, len(groups))))
    return confidence, noise > error_rate(confidence), groups


def simulate_selection(shape, *arguments, use_groups=True):
    """Returns the fraction of samples whose threshold misses TARGET, and each selected threshold's coverage."""
    rng, thresholds = np.random.default_rng(0), []
    for _ in range(SAMPLE_COUNT):
        confidence, correct, groups = simulate_predictions(rng, ERROR_RATES[shape], *arguments)
        search = ThresholdSearch(confidence, correct, groups if use_groups else np.arange(len(groups)))
        thresholds += filter(None, [search.select_threshold(TARGET)])
    misses = [ERROR_RATES[shape](np.linspace(threshold, 1, 1000)).mean() > 1 - TARGET for threshold in thresholds]
    return sum(misses) / SAMPLE_COUNT, 1 - np.array(thresholds)


@pytest.mark.parametrize("arguments", [(500,), (100, 10, 1), (20, 30, 0.8)])
def test_a_search_over_thresholds_misses_the_target_in_at_most_1_sample_of_10(arguments):
    assert simulate_selection("flat", *arguments)[0] <= 0.1


def test_treating_groups_as_independent_images_would_miss_the_target():
    assert simulate_selection("flat", 100, 10, 1, use_groups=False)[0] > 0.3


def test_enough_images_support_the_target_at_a_useful_coverage():
    miss_rate, coverages = simulate_selection("steep", 400, 5, 0.5)
    assert miss_rate <= 0.1
    assert coverages.sum() / SAMPLE_COUNT > 0.5  # the true threshold covers 0.74


def make_predictions(count, error_count=0):
    indices = np.arange(count)
    return SplitPredictions(np.full(count, 0.9), indices >= error_count, groups=indices)


@pytest.mark.parametrize(("count", "error_count"), [(3, 0), (13, 0), (100, 3)])
def test_an_unsupported_target_names_one_that_works_and_enough_images(count, error_count):
    calibration_data = CalibrationData({"val": make_predictions(count, error_count)})
    with pytest.raises(WastebenchError, match=f"the {count} validation images") as caught:
        calibration_data.fit_rule(TARGET)
    max_target, needed = re.search(r"at most --accuracy (\S+)\. .* about (\d+) such", str(caught.value)).groups()
    assert calibration_data.fit_rule(float(max_target)).outcomes["val"][0] == 1
    with pytest.raises(WastebenchError):
        calibration_data.fit_rule(float(max_target) + 0.01)
    CalibrationData({"val": make_predictions(int(needed), int(needed) * error_count // count)}).fit_rule(TARGET)


def test_more_images_dont_help_an_inaccurate_model():
    with pytest.raises(WastebenchError, match="needs a more accurate model"):
        CalibrationData({"val": make_predictions(100, 10)}).fit_rule(TARGET)


def test_out_of_fold_predictions_select_the_threshold_and_test_images_dont():
    val, many = make_predictions(10), SplitPredictions(np.full(200, 0.8), np.ones(200, bool), groups=np.arange(10, 210))
    with pytest.raises(WastebenchError, match="the 10 validation images"):
        CalibrationData({"val": val, "test": many}).fit_rule(TARGET)
    rule = CalibrationData({"val": val, OUT_OF_FOLD: many, "test": make_predictions(40, 30)}).fit_rule(TARGET)
    assert rule.min_confidence == pytest.approx(0.8, abs=1e-5)
    low, high = binomtest(10, 40).proportion_ci()
    assert format_outcome(rule.counts["test"]) == (
        f"coverage 100.0% (40 of 40), selective accuracy 25.0% (10 of 40; 95% CI {low:.1%} to {high:.1%})"
    )


def test_each_abstention_has_a_reason():
    rule = AbstentionRule(accuracy=0.9, min_confidence=0.5, max_distance=0.2)
    reasons = rule.list_reasons(np.array([0.5, 0.4, 0.9, 0.4]), np.array([0.2, 0.1, 0.3, 0.3]))
    assert reasons == [None, "low confidence", "out of distribution", "out of distribution"]
