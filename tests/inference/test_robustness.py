from collections import Counter
from statistics import fmean

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, list_mlflow_runs, make_manifest, read_event_log
from wastebench.datasets.manifest import Manifest
from wastebench.ingest.resolver import resolve_dataset
from wastebench.runs.corruption_results import SAMPLE_FILE, draw_corruption_sample
from wastebench.runs.record import RECORD_FILE
from wastebench.runs.storage import list_stored_runs


def test_the_sample_keeps_class_proportions_and_every_class():
    manifest = make_manifest(["a"] * 3000 + ["b"] * 1000 + ["c"])
    assert Counter(row.label for row in draw_corruption_sample(manifest, "test").rows) == {"a": 150, "b": 50, "c": 1}
    small = make_manifest("aab" * 20)
    assert draw_corruption_sample(small, "test") == small


def test_the_sample_changes_only_with_the_version():
    manifest = Manifest.read(REPOSITORY_ROOT / "datasets/marine/manifest.csv")
    assert draw_corruption_sample(manifest, "test").digest[:16] == "1478166ab7323b0c"


def test_the_sample_of_folds_is_held_out_from_the_saved_model():
    manifest = resolve_dataset("demo-folds3").manifest
    sample_ids = [row.id for row in draw_corruption_sample(manifest, "test").rows]
    assert sample_ids == [row.id for row in manifest.rows if row.split == "fold0"]


def test_corruptions_are_added_to_finished_runs(mlflow_store, install_plugin, event_log):
    install_plugin("draw_logger")
    wastebench.evaluate("logged", "demo", sample=42, seeds=2)
    records, fits = [(run.directory / RECORD_FILE).read_bytes() for run in list_stored_runs()], read_event_log("fits")
    extracted_count = len(read_event_log("extracted"))

    results = wastebench.evaluate("logged", "demo", sample=42, seeds=2, corruptions=True)
    clean, *corrupted = (result for result in results if result.seed == 0)
    assert [(run.directory / RECORD_FILE).read_bytes() for run in list_stored_runs()] == records
    assert read_event_log("fits") == fits
    assert len(read_event_log("extracted")) - extracted_count == 10 * clean.n_test  # the seeds share features
    assert [result.test_set for result in corrupted[:2]] == ["test+motion-blur-1", "test+motion-blur-2"]
    drops = {result.test_set: clean.metrics["accuracy"] - result.metrics["accuracy"] for result in corrupted}
    assert {result.test_set: result.corruption.drop["accuracy"] for result in corrupted} == pytest.approx(drops)
    assert drops["test+jpeg-1"] < 0.2 < drops["test+low-light-2"]  # the model's feature is the darkest colour
    assert clean.mean_drop["accuracy"] == pytest.approx(fmean(drops.values()))
    p_values = {result.test_set: result.corruption.entry_p["accuracy"] for result in corrupted}
    assert p_values["test+low-light-2"] < 0.05 < p_values["test+jpeg-1"]
    logged = {run.info.run_id: run.data.metrics for run in list_mlflow_runs()}
    assert logged[clean.run_id]["corruptions/mean_drop_accuracy"] == pytest.approx(clean.mean_drop["accuracy"])

    for file in (clean.predictions.parents[2] / SAMPLE_FILE, corrupted[-1].predictions):  # as after an interruption
        file.unlink()
    assert wastebench.evaluate("logged", "demo", sample=42, seeds=2, corruptions=True) == results


def test_a_model_that_fails_to_load_keeps_its_clean_result(mlflow_store, install_plugin, event_log):
    install_plugin("draw_logger")
    with pytest.raises(wastebench.EvaluationError, match=r"--corruptions failed for unloadable.*no weights") as error:
        wastebench.evaluate("unloadable", "demo", sample=20, corruptions=True)
    assert [(result.test_set, result.mean_drop) for result in error.value.results] == [("test", None)]
