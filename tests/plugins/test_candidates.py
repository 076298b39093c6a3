import wastebench
from wastebench.model_search.budgets import Budgets
from wastebench.runs.entry import resolve_model_spec
from wastebench_plugins import candidates

TASK = wastebench.SearchTask(format="litert", class_count=9, labeled_count=300, unlabeled_count=1000)


def test_every_candidate_can_be_exported_and_falls_back_for_other_candidates():
    specs = candidates.wastebench_candidates(TASK)
    assert len({spec.model for spec in specs}) == len(specs)
    for spec in specs:
        assert callable(resolve_model_spec(spec.model).cls.export)
        assert set(spec.fallback_for) <= {other.model for other in specs if other is not spec}


def test_the_5_mb_student_is_affordable_in_20_minutes_on_two_cores(monkeypatch):
    monkeypatch.setattr(candidates, "_get_core_count", lambda: 2)
    (student,) = (spec for spec in candidates.wastebench_candidates(TASK) if spec.model == "distilled-5mb")
    assert Budgets(5e6).list_precisions(student.size_bytes)
    assert sum(student.cached_seconds.values()) + student.fit_seconds < 15 * 60
