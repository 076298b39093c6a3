"""Checks the type I error rate and the power of the paired permutation test by simulation."""

import numpy as np
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run, make_manifest, write_class_directories, write_file
from wastebench.cli.main import main
from wastebench.metrics import permutation_test
from wastebench.metrics.permutation_test import PermutationTest

TRIAL_COUNT = 500


@pytest.fixture(autouse=True)
def reduce_permutation_count(monkeypatch):
    monkeypatch.setattr(permutation_test, "PERMUTATION_COUNT", 999)


def create_test(class_count, groups_per_class, size):
    groups = np.arange(class_count * groups_per_class * size) // size
    labels = groups // groups_per_class
    return PermutationTest(make_manifest(map(str, labels), groups.tolist()), "test"), labels, groups


def simulate_predictions(labels, accuracy, rng):
    return np.where(rng.random(len(labels)) < accuracy, labels, (labels + 1) % (labels.max() + 1))


@pytest.mark.parametrize("groups_per_class", [1, 2, 3, 5, 20])
@pytest.mark.parametrize("class_count", [2, 7])
@pytest.mark.parametrize("is_correlated", [False, True], ids=["independent", "correlated within groups"])
def test_the_type_i_error_rate_is_at_most_5_percent(groups_per_class, class_count, is_correlated):
    (test, labels, groups), rng = create_test(class_count, groups_per_class, 10), np.random.default_rng(0)

    def simulate_entry():
        return [
            simulate_predictions(labels, rng.beta(0.5, 0.5, groups.max() + 1)[groups] if is_correlated else 0.5, rng)
        ]

    p_values = [
        list(test.compute_p_values(simulate_entry(), [simulate_entry()])[0].values()) for _ in range(TRIAL_COUNT)
    ]
    margin = 3 * np.sqrt(0.05 * 0.95 / TRIAL_COUNT)  # three standard errors, because 40 rates are checked
    assert np.mean(np.less(p_values, 0.05), axis=0).max() <= 0.05 + margin
    assert test.has_enough_groups == (class_count * groups_per_class > 5)


def test_seed_variance_is_not_significant():
    (test, labels, _), rng = create_test(2, 1000, 1), np.random.default_rng(0)

    def simulate_entry():
        return [simulate_predictions(labels, rng.normal(0.7, 0.05), rng) for _ in range(3)]

    assert (
        np.mean([test.compute_p_values(simulate_entry(), [simulate_entry()])[0]["accuracy"] < 0.05 for _ in range(100)])
        <= 0.08
    )


def test_a_real_gain_is_significant_and_identical_predictions_are_not():
    (test, labels, _), rng = create_test(2, 300, 1), np.random.default_rng(0)
    worse, better = (
        [simulate_predictions(labels, accuracy, rng) for _ in range(seeds)] for accuracy, seeds in ((0.8, 3), (0.87, 1))
    )
    gain, no_gain = test.compute_p_values(worse, [better, worse])
    assert max(gain.values()) < 0.01
    assert no_gain == {"f1_macro": 1, "accuracy": 1}
    assert test.compute_p_values(better, [worse]) == [gain]


def test_the_holm_correction_controls_the_family_wise_error_rate():
    (test, labels, _), rng = create_test(2, 100, 1), np.random.default_rng(0)
    false_rejections = []
    for _ in range(60):
        entries = [[simulate_predictions(labels, accuracy, rng)] for accuracy in [0.8] * 10 + [0.4]]
        order = np.argsort([-np.mean(simulate_entry[0] == labels) for simulate_entry in entries], kind="stable")
        is_tied = dict(zip(order, test.find_ties_with_first([entries[index] for index in order]), strict=True))
        assert not is_tied[10]
        false_rejections.append(not (order[0] == 0 or is_tied[0]))
    assert np.mean(false_rejections) <= 0.05


def test_compare_reports_too_few_groups_and_the_minimum_p_value(mlflow_store, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(permutation_test, "PERMUTATION_COUNT", 9999)
    files = write_class_directories(tmp_path, {"p": 30})
    rows = [
        f"{file},{'ab'[index % 2]},{'test' if index < 20 else 'train'},{index % 2 if index < 20 else index}"
        for index, file in enumerate(files)
    ]
    table_file = write_file(tmp_path / "two.csv", "\n".join(["path,label,split,group", *rows]).encode())
    for dataset, expected in ((table_file, "too few groups"), ("demo", "p < 0.001")):
        create_scored_run("wrong", dataset, right=0), create_scored_run("right", dataset, right=1)
        assert main(["compare", "wrong", "right", "--dataset", str(dataset)]) == 0
        assert capsys.readouterr().out.count(expected) == 2


def test_compare_gives_no_f1_for_a_class_that_the_test_set_lacks():
    compared, _ = wastebench.compare("random", "majority", datasets=["wild"], repo=REPOSITORY_ROOT)
    assert compared.test_set == "landfill"
    assert sorted(compared.f1_by_class) == ["compost", "glass", "metal", "paper", "plastic"]
