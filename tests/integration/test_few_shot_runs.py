import json

import pytest

import wastebench
from tests.helpers import read_event_log
from wastebench.cli.main import main
from wastebench.datasets.few_shot import draw_shots
from wastebench.datasets.manifest import Manifest
from wastebench.execution.planning import plan_jobs
from wastebench.ingest.resolver import resolve_dataset
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.dataset_lookup import get_saved_model_manifest


def get_keys(dataset, manifest, split):
    return set(dataset.get_images(manifest.splits[split]).keys)


def test_a_model_gets_only_its_draw_and_the_test_images(mlflow_store, install_plugin, event_log, capsys):
    install_plugin("draw_logger")
    main(["evaluate", "--model=logged", "--dataset=demo", "--shots=3,1", "--seeds=2", "--json"])
    results, dataset = json.loads(capsys.readouterr().out), resolve_dataset("demo")
    assert [(result["shots"], result["seed"], result["n_test"]) for result in results] == [
        (shots, seed, 80) for shots in (1, 3) for seed in (0, 1)
    ]
    draws = [draw_shots(dataset.manifest, result["shots"], result["seed"]) for result in results]
    expected = [get_keys(dataset, draw, split) for draw in draws for split in ("train", "val")]
    assert [set(keys.split(",")) for keys in read_event_log("fits")] == expected
    assert set(read_event_log("extracted")) == get_keys(dataset, dataset.manifest, "test").union(*expected)
    run = list_stored_runs()[0]
    assert get_saved_model_manifest(run) == draws[-1]
    assert Manifest.read(run.directory / "artifacts/shots.csv").splits["train"] == draws[-1].splits["train"]
    assert wastebench.evaluate("logged", "demo", shots=3)[0].reused


@pytest.mark.parametrize(("split", "val_count"), [("test", 3 * 4 * 2), ("val", 280)])
def test_every_fold_has_its_own_draw(split, val_count, mlflow_store, install_plugin, event_log):
    install_plugin("draw_logger")
    (result,) = wastebench.evaluate("logged", "demo-folds3", shots=2, split=split)
    (run,) = list_stored_runs()
    assert (result.n_test, run.record.scores["val"].n) == (280, val_count)
    assert result.val_metrics["accuracy"] > 0.4  # predictions in another order would score 0.25
    fits = read_event_log("fits")
    assert [len(keys.split(",")) for keys in fits] == [4 * 2] * 6
    assert set(fits[0].split(",")) == get_keys(resolve_dataset("demo"), get_saved_model_manifest(run), "train")


def plan_demo_jobs(model="majority", **options):
    return plan_jobs([model], ["demo"], ["none"], {}, 1, "test", **options)[0]


def test_shots_are_in_the_key_only_when_given():
    jobs = [*plan_demo_jobs(), *plan_demo_jobs(shots=[1, 5, 5])]
    assert len({job.fingerprint.seed_group for job in jobs}) == len(jobs) == 3
    assert "shots" not in jobs[0].fingerprint.model_dump()


def test_an_entry_label_carries_its_shots():
    assert [job.shots for job in plan_demo_jobs("majority (5-shot)")] == [5]
    assert [job.shots for job in plan_demo_jobs("majority (5-shot)", shots=[2])] == [2]
    with pytest.raises(wastebench.WastebenchError, match="different shot counts"):
        wastebench.evaluate(["majority (5-shot)", "random"], "demo")


def test_a_zero_shot_model_runs_once(capsys):
    assert [job.shots for job in plan_demo_jobs("siglip2-zeroshot", shots=[1, 5])] == [None]
    assert "runs without --shots" in capsys.readouterr().err


def test_a_shortfall_is_stored_with_the_run():
    enough, short = plan_demo_jobs(shots=[1, 30], sample=100)
    assert (len(enough.dataset.warnings), len(short.dataset.warnings)) == (0, 1)


@pytest.mark.parametrize("shots", [0, -1, 1.5, "five", True, [1, None], range(1, 200)])
def test_invalid_shots_are_rejected(shots):
    with pytest.raises(wastebench.WastebenchError, match="--shots"):
        wastebench.evaluate("majority", "demo", shots=shots)
