import pytest
from hypothesis import given
from hypothesis import strategies as st

import wastebench
from tests.helpers import create_scored_run, list_mlflow_runs, write_class_directories
from wastebench.tracking.run_logger import sanitize_names


@given(st.lists(st.text("aA +#/._่้ก", max_size=4), unique=True))
def test_sanitized_names_are_valid_and_distinct(names):
    from mlflow.utils.validation import _validate_metric_name

    for allowed in ("", "/"):
        keys = sanitize_names(names, allowed).values()
        assert len({name.casefold() for name in keys}) == len(names)
        for name in keys:
            _validate_metric_name(f"test_class_f1/{name}")


def test_classes_with_similar_names_get_separate_metrics(mlflow_store, tmp_path):
    classes = ["paper cup", "paper_cup", "C++", "C##", "ไม้", "ไม่", "glass jar"]
    write_class_directories(tmp_path / "d", dict.fromkeys(classes, 4))
    (result,) = wastebench.evaluate("random", tmp_path / "d")
    logged = {
        name: value for name, value in list_mlflow_runs()[0].data.metrics.items() if name.startswith("test_class_f1/")
    }
    assert sorted(logged.values()) == sorted(class_metrics["f1"] for class_metrics in result.per_class.values())
    assert "test_class_f1/glass_jar" in logged


def test_class_missing_from_the_test_set_has_no_f1(mlflow_store, tmp_path):
    write_class_directories(tmp_path / "d", {"train/a": 4, "train/b": 4, "train/c": 4, "test/a": 2, "test/b": 2})
    result = create_scored_run("tool", tmp_path / "d", right=0)
    assert result.per_class["b"] == {"precision": 0, "recall": 0, "f1": 0, "support": 2}
    assert result.per_class["c"] == {"support": 0}
    logged = {name: value for name, value in list_mlflow_runs()[0].data.metrics.items() if "class_f1" in name}
    assert logged == {"test_class_f1/a": pytest.approx(2 / 3), "test_class_f1/b": 0}
    assert '"classF1":["66.7","0.0",""]' in wastebench.report(format="html")
