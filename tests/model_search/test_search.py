"""The schedule, with simulated runs on a fake clock."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from wastebench import WastebenchError
from wastebench.execution.deadline import DeadlineError
from wastebench.model_search.budgets import Budgets
from wastebench.model_search.candidate import Candidate, FileMeasurement, FitResult
from wastebench.model_search.report import describe_failure, format_candidate_table, list_candidate_results
from wastebench.model_search.search import Search
from wastebench.plugin_api.candidates import CandidateSpec

FOLD_SIZE, EXPORT_SECONDS = 50, 20
FIVE_MEGABYTES = Budgets(5e6)


def make_spec(name, accuracy, seconds=2, size=3e6, teacher_seconds=0, fallback_for=(), **behavior):
    """`params` holds the simulated behavior."""
    return CandidateSpec(
        name,
        {"accuracy": accuracy, "size": size} | behavior,
        size_bytes=size,
        fit_seconds=seconds,
        cached_seconds={"teacher": teacher_seconds} if teacher_seconds else {},
        fallback_for=fallback_for,
    )


PROBE = make_spec("probe", 0.6)
STUDENT = make_spec("student", 0.8, 400, teacher_seconds=300)


@dataclass
class FakeTrainer:
    time: float = 0
    fits: list = field(default_factory=list)  # (label, fold)
    has_teacher: bool = False

    def advance(self, seconds, deadline=np.inf):
        if seconds and self.time + seconds > deadline:
            self.time = max(self.time, deadline)
            raise DeadlineError
        self.time += seconds

    def predict(self, candidate, loss=0):
        params = candidate.spec.params
        accuracy = params["accuracy"] + candidate.uses_extra_data * params.get("extra_gain", 0) - loss
        return np.arange(FOLD_SIZE) < round(accuracy * FOLD_SIZE)

    def is_finished(self, candidate, fold):
        return (candidate.label, fold) in self.fits

    def fit(self, candidate, folds, deadline):
        spec = candidate.spec
        if "error" in spec.params:
            raise WastebenchError(spec.params["error"])
        seconds, teacher_seconds = spec.fit_seconds * spec.params.get("slowdown", 1), sum(spec.cached_seconds.values())
        for fold in folds:
            if not self.is_finished(candidate, fold):
                self.advance(seconds + (0 if self.has_teacher else teacher_seconds), deadline)
                self.has_teacher |= bool(teacher_seconds)
                self.fits.append((candidate.label, fold))
        return [FitResult("id", seconds + teacher_seconds, self.predict(candidate)) for _ in folds]

    def measure(self, candidate, precision, deadline):
        self.advance(EXPORT_SECONDS, deadline)
        params = candidate.spec.params
        correct = self.predict(candidate, 0 if precision == "fp32" else params.get("int8_loss", 0))
        size = params["size"] * (4 if precision == "fp32" else 1)
        return FileMeasurement(
            precision, precision, size, params.get("latency", 0.01) / (2 if precision == "int8" else 1), correct
        )

    def check_target(self, candidate):
        if "target_error" in candidate.spec.params:
            raise WastebenchError(candidate.spec.params["target_error"])

    def export(self, candidate, fold, accuracy):
        self.advance(EXPORT_SECONDS)
        if fold is None and "refit_error" in candidate.spec.params:
            raise WastebenchError(candidate.spec.params["refit_error"])
        return candidate.label, fold, candidate.file.precision


def run_search(specs, minutes=20, budgets=FIVE_MEGABYTES, trainer=None, variants=(False,)):
    trainer = trainer or FakeTrainer()
    candidates = [Candidate(spec, spec.model, variant) for variant in variants for spec in specs]
    search = Search(
        candidates, trainer, budgets, np.arange(5 * FOLD_SIZE), 5, 60 * minutes, trainer.time, lambda: trainer.time
    )
    selection = search.run()
    assert trainer.time - search.start_time <= 60 * minutes
    return search, selection


def list_folds(search, label):
    return [fold for fitted_label, fold in search.trainer.fits if fitted_label == label]


@pytest.mark.parametrize(
    ("minutes", "student_folds", "exported"),
    [
        (10, [], ("probe", None)),
        (15, [0], ("student", 0)),
        (21, [0, None], ("student", None)),
        (28, [0, 1, None], ("student", None)),
        (60, [0, 1, 2, 3, 4, None], ("student", None)),
    ],
)
def test_an_expensive_candidate_gets_one_fold_then_the_refit_then_further_folds(minutes, student_folds, exported):
    search, selection = run_search([STUDENT, PROBE], minutes)
    assert search.trainer.fits[:5] == [("probe", fold) for fold in range(5)]
    assert list_folds(search, "student") == student_folds
    assert selection.export[:2] == exported
    assert bool(selection.refit_obstacle) == (exported[1] == 0)


@pytest.mark.parametrize("slowdown", [0.5, 1.5, 3, 100])
@pytest.mark.parametrize("minutes", [2, 14, 20, 45])
def test_a_wrong_estimate_still_gives_an_export_within_the_limit(slowdown, minutes):
    student = make_spec("student", 0.8, 400, teacher_seconds=300, slowdown=slowdown)
    search, selection = run_search([student, PROBE], minutes)
    assert selection.export[0] == ("student" if list_folds(search, "student") else "probe")


def test_a_second_command_reuses_the_runs_and_continues():
    search, _ = run_search([PROBE, STUDENT], 15)
    search, selection = run_search([PROBE, STUDENT], 10, trainer=search.trainer)
    assert list_folds(search, "student") == [0, None]
    assert selection.export[:2] == ("student", None)


def test_a_clearly_worse_candidate_gets_no_further_expensive_fold_and_no_export():
    search, _ = run_search([PROBE, make_spec("student", 0.3, 400)], 60)
    assert list_folds(search, "student") == [0]
    assert search.candidates[1].file is None


def test_a_fallback_is_tried_only_if_the_preferred_model_is_rejected():
    small = make_spec("small", 0.7, 100, fallback_for=["large"])
    search, selection = run_search([small, make_spec("large", 0.8, 200)])
    assert (selection.export[0], list_folds(search, "small")) == ("large", [])
    _, selection = run_search([small, make_spec("large", 0.8, 200, latency=1)], budgets=Budgets(5e6, 0.05))
    assert selection.export[0] == "small"


@pytest.mark.parametrize(
    ("budgets", "precision"), [(Budgets(), "fp32"), (Budgets(10e6), "int8 weights"), (Budgets(20e6, 0.006), "int8")]
)
def test_the_most_exact_precision_within_the_budgets_is_exported(budgets, precision):
    assert run_search([PROBE], budgets=budgets)[1].export == ("probe", None, precision)


def test_the_quantized_predictions_decide():
    specs = [PROBE, make_spec("student", 0.8, 400, int8_loss=0.5)]
    assert [run_search(specs, 15, budgets)[1].export[0] for budgets in (Budgets(), FIVE_MEGABYTES)] == [
        "student",
        "probe",
    ]


def test_the_loss_from_quantization_counts_for_every_fold():
    _, selection = run_search([make_spec("probe", 0.9, int8_loss=0.2)])
    assert (selection.accuracy.value, selection.accuracy.image_count) == (pytest.approx(0.7), 250)


def test_if_nothing_fits_the_nearest_candidate_is_named():
    search, selection = run_search([make_spec("large", 0.9, size=90e6), PROBE], budgets=Budgets(1e6))
    assert (selection, search.trainer.time) == (None, 0)
    assert describe_failure(search).endswith("is probe, at about 3.00 MB: pass --max-size 3.5MB.")
    search, _ = run_search([PROBE], budgets=Budgets(5e6, 0.001))
    assert describe_failure(search).endswith("is probe, at 3.00 MB and 5.0 ms: pass --max-latency 5.8ms.")


def test_the_suggested_time_limit_is_enough():
    search, _ = run_search([STUDENT], 1)
    minutes = int(describe_failure(search).rpartition("--time-limit ")[2].removesuffix("m."))
    assert run_search([STUDENT], minutes)[1]


def test_a_failure_costs_only_its_candidate():
    specs = [PROBE, make_spec("broken", 0.9, error="no weights."), make_spec("unsure", 0.9, target_error="too few.")]
    search, selection = run_search(specs)
    outcomes = [item.outcome for item in list_candidate_results(search, selection.candidate)]
    assert outcomes == ["selected", "rejected: too few.", "failed: no weights."]
    assert describe_failure(run_search(specs[1:])[0]) == "No model was exported. unsure rejected: too few."


def test_a_refit_over_budget_is_replaced_by_the_validated_model():
    _, selection = run_search([make_spec("probe", 0.6, refit_error="5.01 MB exceeds --max-size")])
    assert selection.export[1] == 0
    assert "5.01 MB" in selection.refit_obstacle


@pytest.mark.parametrize(("gain", "label"), [(0.1, "student (extra data)"), (-0.1, "student")])
def test_cheap_candidates_decide_whether_an_expensive_one_gets_the_extra_data(gain, label):
    specs = [make_spec("probe", 0.6, extra_gain=gain), make_spec("student", 0.8, 400, extra_gain=gain)]
    search, selection = run_search(specs, variants=(False, True))
    assert selection.export[:2] == (label, None)
    assert {name for name, _ in search.trainer.fits} == {"probe", "probe (extra data)", label}
    rows, header = format_candidate_table(list_candidate_results(search, selection.candidate))
    effects = {row[0]: row[header.index("extra data")] for row in rows}
    assert effects["probe (extra data)"].startswith(f"{100 * gain:+.1f} (")
