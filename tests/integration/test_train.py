import json
import time
from pathlib import Path

import pytest

import wastebench
from tests.helpers import list_mlflow_runs, read_event_log
from tests.helpers.exports import predict_classes, write_dataset
from wastebench.cli.main import main
from wastebench.execution.deadline import DeadlineError
from wastebench.execution.executor import ExecutorOptions
from wastebench.execution.planning import plan_jobs
from wastebench.execution.scheduler import run_jobs
from wastebench.plugin_api.plugin_manager import get_plugin_manager

COLORS = ("blue", "lime", "red")


@pytest.fixture
def set_candidates(install_plugin, event_log, mlflow_store, monkeypatch):
    """Replaces the built-in candidates with the named models."""
    install_plugin("exporting_models")
    install_plugin("search_candidates")
    get_plugin_manager()._manager.unregister(name="builtin-candidates (wastebench)")
    return lambda names: monkeypatch.setenv("CANDIDATES", names)


@pytest.mark.slow
def test_train_selects_refits_and_exports(set_candidates, capsys):
    set_candidates("blind logged mean missing")
    photos = write_dataset(Path("photos"), COLORS)
    result = wastebench.train(photos, "sorter", max_size="1MB", accuracy=0.5, group_by="none", folds=3)
    outcomes = {candidate.entry: candidate.outcome for candidate in result.candidates}
    assert outcomes["logged"] == "selected"
    assert outcomes["blind"].startswith("rejected: --accuracy 0.5 can't be reached")
    assert outcomes["mean"] == "skipped: it has no `export` method."
    assert outcomes["missing"].startswith("skipped: Unknown model 'missing'")
    assert read_event_log("fits") == ["39:0", "40:0", "41:0", "60:0"]
    assert (result.is_refit, result.training_count, result.accuracy.image_count) == (True, 60, 60)
    assert result.accuracy.interval[0] < result.accuracy.value == 1
    assert result.export.rule.max_distance
    assert result.file.stat().st_size == result.export.files[0].size_bytes
    assert predict_classes("sorter", [photos / color / "0.png" for color in COLORS]) == list(COLORS)
    assert "60 held-out images" in Path("sorter/README.md").read_text()
    assert [run.info.status for run in list_mlflow_runs()] == ["FINISHED"] * 7

    set_candidates("logged")
    previous_model = result.file.read_bytes()
    arguments = ["train", "--dataset", "photos", "--out", "sorter", "--group-by", "none", "--folds", "3", "--json"]
    capsys.readouterr()
    assert main([*arguments, "--max-size", "100B"]) == 1
    output = capsys.readouterr()
    assert "exceeds --max-size" in json.loads(output.out)["candidates"][0]["outcome"]
    assert "The nearest to the budgets is logged" in output.err
    assert (len(read_event_log("fits")), result.file.read_bytes()) == (4, previous_model)


@pytest.mark.extended
def test_a_given_split_is_kept_and_extra_data_is_compared(set_candidates, capsys):
    set_candidates("logged")
    write_dataset(Path("all"), (*COLORS, "navy"))
    for file in list(Path("all").glob("*/*.png")):
        split = "train" if int(file.stem) < 10 else "val" if int(file.stem) < 16 else "test"
        directory = Path("extra/navy") if file.parent.name == "navy" else Path("photos", split, file.parent.name)
        directory.mkdir(parents=True, exist_ok=True)
        file.rename(directory / file.name)
    options = ["--extra-train", "extra", "--map", "navy=blue", "--group-by", "none"]
    assert main(["train", "--dataset", "photos", "--out", "sorter", *options]) == 0
    assert read_event_log("fits") == ["30:0", "50:0", "48:0"]
    output = capsys.readouterr().out
    assert "+0.0 (+0.0 to +0.0)" in output
    assert "from 18 held-out images" in output
    assert "given split 'test', which the selection did not use: 100.0%" in output


@pytest.mark.slow
def test_a_run_is_stopped_at_the_deadline(set_candidates):
    jobs, failures = plan_jobs(["endless"], ["demo"], ["none"], {}, 1, "test")
    with pytest.raises(DeadlineError):
        run_jobs(jobs, False, failures, ExecutorOptions(), deadline=time.monotonic())
    assert [run.info.status for run in list_mlflow_runs()] == ["KILLED"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": "5"}, "--max-size must be a positive number with a unit"),
        ({"format": "coreml"}, "--format is onnx or litert"),
        ({"accuracy": 95}, "--accuracy must be a fraction"),
        ({"out": __file__}, "is a file"),
    ],
)
def test_invalid_options_are_rejected_before_any_image_is_read(options, message):
    with pytest.raises(wastebench.WastebenchError, match=message):
        wastebench.train("./missing", **{"out": "sorter"} | options)
