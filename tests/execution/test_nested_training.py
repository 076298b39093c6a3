"""`Run.train_entry`: the nested entry is part of the run's identity and cost, and sees only the run's data."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import wastebench
from tests.helpers import list_logged_epochs, read_event_log
from wastebench.datasets.demo import create_demo_dataset
from wastebench.datasets.few_shot import draw_shots
from wastebench.execution.job import Job, copy_with, train_model
from wastebench.execution.worker import get_process_config
from wastebench.fingerprint.staleness import describe_staleness
from wastebench.runs.entry import make_entries


@pytest.fixture(autouse=True)
def plugin_file(install_plugin, event_log):
    return install_plugin("teacher_student")


def create_job(model="student", **params):
    (entry,), _ = make_entries([model], ["none"], params)
    return Job(entry, create_demo_dataset().sample(40), seed=0)


def test_the_teacher_is_disclosed_and_gets_its_environment():
    entry = create_job().entry
    assert entry.pretraining == "none; teacher teacher: WebLI"
    assert get_process_config(entry)[0]["TEACHER_MODE"] == "1"
    assert create_job(teacher="labels-only").entry.pretraining == "none; teacher labels-only: not stated"


def test_a_label_gives_parameters_and_an_augmentation():
    assert create_job(teacher="teacher +marin size=4 shear=5").entry.nested["teacher"].label == (
        "teacher shear=5.0 size=4 +marin"
    )


def test_a_new_version_of_the_teacher_changes_the_keys_and_makes_runs_stale(monkeypatch):
    old_job = create_job(teacher="colour-rf trees=3")
    record = SimpleNamespace(fingerprint=old_job.fingerprint, self_reported=False)
    assert describe_staleness(record) == ""
    monkeypatch.setitem(old_job.entry.nested["teacher"].model.code.numbers, "colour", 99)
    new_job = create_job(teacher="colour-rf trees=3")
    assert new_job.fingerprint.key != old_job.fingerprint.key
    assert new_job.cache_key(["soft labels"], None) != old_job.cache_key(["soft labels"], None)
    assert "colour" in describe_staleness(record)


def test_a_model_without_a_teacher_stores_no_nested_field():
    assert "nested" not in create_job("majority").fingerprint.model_dump_json()


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("", "expected MODEL"),
        ("teacher 4", "expected MODEL"),
        ("teacher +flips +marin", "expected MODEL"),
        ("teacher 'size=4", "closing quotation"),
        ("techer", "techer"),
        ("teacher sise=4", "sise"),
        ("teacher size=big", "size takes int"),
        ("teacher api_key=sk-0123456789", "WASTEBENCH_SECRET_API_KEY"),
    ],
)
def test_an_invalid_label_is_rejected_when_planning(label, cause):
    with pytest.raises(wastebench.WastebenchError, match=f"--param teacher: .*{cause}") as error:
        create_job(teacher=label)
    assert "0123456789" not in str(error.value)


def test_the_teacher_shares_its_own_runs_cache_and_its_cost_counts_once(data_directory, tmp_path):
    teacher_job, student_job = create_job("teacher"), create_job()
    teacher, _ = train_model(teacher_job, tmp_path / "teacher", teacher_job.create_cache())
    teacher.predict_proba(teacher_job.dataset.get_images(teacher_job.dataset.get_split("val")))
    extracted = read_event_log("extracted")
    for file in data_directory.glob("cache/*/*.npz"):
        with np.load(file) as shard:
            arrays = dict(shard)
        np.savez(file, **arrays | {"cost": [1000.0, 0, 0]})

    _, cost = train_model(student_job, tmp_path / "student", student_job.create_cache())

    assert read_event_log("extracted") == extracted
    assert cost.seconds == pytest.approx(1000 * len(extracted), abs=500)
    assert list_logged_epochs(tmp_path / "student") == []


def test_the_teacher_trains_on_the_data_of_the_fold_or_the_draw(tmp_path):
    job = create_job()
    subset = replace(job.dataset, manifest=draw_shots(job.dataset.manifest, 1, seed=5))
    expected = []
    for index, derived_job in enumerate([copy_with(job, dataset=subset), replace(job, shots=2)]):
        train_model(derived_job, tmp_path / str(index), derived_job.create_cache())
        expected += derived_job.get_training_images().keys
    assert read_event_log("teacher images") == expected


def test_a_teacher_without_probabilities_gives_one_hot_rows(tmp_path):
    job = create_job(teacher="labels-only")
    student, _ = train_model(job, tmp_path / "run", job.create_cache())
    assert (student.soft_labels == np.eye(student.soft_labels.shape[1])[1]).all()
