"""The maintainers' measurements of latency and exported size."""

import pytest

import wastebench
from tests.helpers.leaderboard import copy_baseline, record_rerun, update_metadata
from wastebench import WastebenchError
from wastebench.api import measure
from wastebench.exports import writing
from wastebench.leaderboard import latency
from wastebench.leaderboard.checkout import Checkout
from wastebench.leaderboard.measurements import Export, read_measurements, write_measurements
from wastebench.leaderboard.verification import (
    create_rerun_record,
    read_submission,
    verify_submissions,
    write_rerun_record,
)
from wastebench.selection.dataset_lookup import lookup_dataset


def get_results(root):
    return {verified.name: verified.all_results[0] for verified in verify_submissions(Checkout(root))}


def test_latency_is_shared_resumed_and_kept_to_one_processor(checkout, synthetic_compostnet, monkeypatch):
    outcomes = [0.25, WastebenchError("other processes used the cores"), 0.5, 0.1, 0.2]

    def pop_outcome(job, worker):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(latency, "measure_entry_latency", pop_outcome)
    monkeypatch.setattr(measure, "gpus", tuple)
    for name, changes in {"a": {}, "b": {"augment": "flips"}, "c": {"model": "majority"}}.items():
        update_metadata(directory := copy_baseline(checkout, name), **changes)
        record_rerun(checkout, directory)
    copy_baseline(checkout, "unverified")
    with pytest.raises(WastebenchError, match=r"^The latency of c is not measured: other processes"):
        measure.measure_submissions("latency", repo=checkout)
    measure.measure_submissions("latency", repo=checkout)
    latencies = {name: entry.compute_mean_cost("latency_seconds") for name, entry in get_results(checkout).items()}
    assert latencies == {"a": 0.25, "b": 0.25, "c": 0.5, "unverified": None}
    monkeypatch.setattr(measure, "describe_hardware", lambda: "Another processor")
    with pytest.raises(WastebenchError, match="and this is Another processor"):
        measure.measure_submissions("latency", "a", checkout, force=True)
    measure.measure_submissions("latency", repo=checkout, force=True)
    entry = get_results(checkout)["c"]
    assert (entry.latency_seconds, entry.get_hardware("latency_seconds")) == (0.2, "Another processor")
    update_metadata(directory, model="colour-rf")
    record_rerun(checkout, directory)
    assert get_results(checkout)["c"].latency_seconds is None


def test_a_staged_entry_is_timed_after_one_epoch_of_each_stage(checkout, synthetic_compostnet):
    changes = {"model": "mobilenetv2-lr", "params": {"scheme": "staged"}}
    submission = read_submission(copy_baseline(checkout)).model_copy(update=changes)
    submission.datasets["trashnet"].settings = {"scheme": "staged", "epochs": 100}
    job = latency.plan_timing_job(submission, synthetic_compostnet)
    assert job.entry.params == {"scheme": "staged", "epochs": 2, "frozen_epochs": 1}


def test_an_exported_size_applies_only_to_the_results_that_it_was_measured_for(checkout):
    directory = copy_baseline(checkout)
    write_rerun_record(
        Checkout(checkout), "random", record := create_rerun_record(directory, read_submission(directory))
    )
    measurements = read_measurements(Checkout(checkout))
    for digest, is_applied in ((record.parts["trashnet"], True), ("earlier", False)):
        export = Export(digest=digest, format="litert", precision="int8", size_bytes=42, agreement=1)
        measurements.exports["random"] = {"trashnet": export}
        write_measurements(Checkout(checkout), measurements)
        assert (get_results(checkout)["random"].deployed_size_bytes == 42) == is_applied
        wastebench.build_leaderboard(checkout)
        assert ("42\N{NO-BREAK SPACE}B" in (checkout / "leaderboard/README.md").read_text()) == is_applied


@pytest.mark.extended
@pytest.mark.network
def test_a_network_is_timed_and_exported(mlflow_store, checkout, synthetic_compostnet, monkeypatch):
    monkeypatch.setattr(measure, "gpus", tuple)
    # Otherwise an export would download the published compostnet.
    monkeypatch.setattr(writing, "_get_training_dataset", lambda run: lookup_dataset(synthetic_compostnet))
    wastebench.evaluate("mobilenetv2-lr", synthetic_compostnet, seeds=3, params={"size": 96})
    name = wastebench.submit("mobilenetv2-lr", repo=checkout).name
    wastebench.rerun(name, checkout, reuse=True)
    monkeypatch.setattr(latency, "MAX_OTHER_CPU_FRACTION", -1)
    with pytest.raises(WastebenchError, match="other processes used"):
        measure.measure_submissions("latency", repo=checkout)
    monkeypatch.setattr(latency, "MAX_OTHER_CPU_FRACTION", 1)
    measure.measure_submissions(repo=checkout)
    entry = get_results(checkout)[name]
    assert entry.latency_seconds > 0
    assert 10**6 < entry.export.size_bytes < entry.compute_mean_cost("model_size_bytes")
