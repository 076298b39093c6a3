"""Commands select the runs that their arguments name, and print the selection."""

import json
import shutil
import sys

import pytest

import wastebench
from tests.helpers import (
    REPOSITORY_ROOT,
    create_scored_run,
    make_noise_image,
    write_class_directories,
    write_file,
)
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.datasets.options import DatasetOptions
from wastebench.runs.storage import list_stored_runs


@pytest.mark.slow
def test_every_command_accepts_the_names_that_tables_print(mlflow_store, tmp_path, capsys):
    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 0
        return capsys.readouterr()

    image = write_file(tmp_path / "new.png", make_noise_image(0))
    table = run_command("evaluate", "--model=colour-rf", "--dataset=demo", "--augment=flips", "--param=trees=3").out
    entry, dataset, _, _, short_id = [cell.strip() for cell in table.splitlines()[2].split("  ") if cell][:5]
    assert (entry, dataset) == ("colour-rf trees=3 +flips", "demo (synthetic)")
    sample_result = json.loads(
        run_command("evaluate", "--model", entry, "--dataset", dataset, "--sample=60", "--json").out
    )[0]
    create_scored_run("tool")
    for name in (short_id, entry):
        assert json.loads(run_command("evaluate", "--model", name, "--dataset=demo@synthetic-v1", "--json").out)[0][
            "reused"
        ]
        assert f"runs {short_id})" in run_command("compare", name, "tool", "--dataset", dataset).out
        assert short_id in run_command("runs", name).out
    message = run_command("predict", "colour-rf", image).err
    assert message.startswith(f"Using run {short_id} ({entry} on demo@synthetic-v1, seed 0)")
    assert sample_result["run_id"][:8] in message
    assert wastebench.predict(entry, image, dataset=sample_result["dataset"])[0]["run_id"] == sample_result["run_id"]
    assert [
        result["run_id"] for result in json.loads(run_command("runs", "--dataset=demo-sample60", "--json").out)
    ] == [sample_result["run_id"]]
    assert [
        len(wastebench.list_runs(**filters)) for filters in ({"seed": 1}, {"limit": 1}, {"params": {"trees": "3.0"}})
    ] == [0, 1, 2]


def test_compare_names_the_version_of_a_changed_directory(mlflow_store, tmp_path, capsys):
    write_class_directories(directory := tmp_path / "bins", {"a": 10, "b": 10})
    old, _ = (create_scored_run(model, directory, 0, 0.5, DatasetOptions(test_share=0.4)) for model in "xy")
    for options in ({}, {"test_share": 0.4}):
        assert (
            wastebench.compare("x", "y", datasets=[str(directory)], **options)[0].dataset_version == old.dataset_version
        )
    write_file(directory / "a/new.png", make_noise_image(99))
    capsys.readouterr()
    assert wastebench.compare("x", "y")[0].dataset_version == old.dataset_version
    assert f"bins@{old.dataset_version} is an old version" in capsys.readouterr().err
    with pytest.raises(WastebenchError, match=f"--model x --dataset {directory} --test-share 0.4 --split val --seeds"):
        wastebench.compare("x", "y", datasets=[directory], test_share=0.4, split="val")
    with pytest.raises(WastebenchError, match=f"only on bins@{old.dataset_version}"):
        wastebench.compare("x", "y", datasets=[directory])
    new, _ = (create_scored_run(model, "bins") for model in "xy")
    assert [result.dataset_version for result in wastebench.compare("x", "y")] == [new.dataset_version]
    assert f"Both also ran on bins@{old.dataset_version}" in capsys.readouterr().err
    assert wastebench.compare("x", "y", datasets=[f"bins@{old.dataset_version}"])[0].run_ids[0] == [old.run_id]


def test_a_local_run_on_other_data_hides_no_submission(mlflow_store, checkout):
    for name in ("random", "dinov2-svm--1560d8"):
        shutil.copytree(REPOSITORY_ROOT / "leaderboard/submissions" / name, checkout / "leaderboard/submissions" / name)
    wastebench.evaluate("random", "demo")
    comparisons = wastebench.compare("random", "dinov2-svm size=336", datasets=["marine"], repo=checkout)
    assert [result.entries for result in comparisons] == [("random (submitted)", "dinov2-svm size=336 (submitted)")]
    assert len(wastebench.compare("random", "dinov2-svm--1560d8", repo=checkout)) == 3


def test_score_replaces_a_seed_only_with_an_explicit_seed(mlflow_store):
    first = create_scored_run("tool")
    again = wastebench.score(first.predictions, "demo", model="tool")[0]
    other = create_scored_run("other", "demo", 0, 0.9).predictions
    with pytest.raises(WastebenchError, match="Pass --seed 1 to add a seed, or --seed 0"):
        wastebench.score(other, "demo", model="tool")
    assert wastebench.compare("tool", "other")[0].run_ids[0] == [again.run_id]
    assert wastebench.score(other, "demo")[0].run_id is None
    assert len(wastebench.list_runs()) == 3


def test_stale_runs_are_submitted_with_a_notice_and_never_mixed_with_newer_runs(
    mlflow_store, synthetic_compostnet, install_plugin, checkout, capsys
):
    def edit_plugin(old, new):
        plugin_file.write_text(plugin_file.read_text().replace(old, new))
        sys.modules.pop("constant_features", None)
        install_plugin("constant_features")

    plugin_file = install_plugin("constant_features")
    stale_ids = [result.run_id[:8] for result in wastebench.evaluate("constant", synthetic_compostnet, seeds=3)][::2]
    edit_plugin("np.ones", "2 * np.ones")
    wastebench.evaluate("constant", synthetic_compostnet)
    assert [bool(run["outdated"]) for run in wastebench.list_runs()] == [False, True, True, True]
    edit_plugin("Constant)", "Constant, code_url='https://example.org/m')")
    capsys.readouterr()
    directory = wastebench.submit("constant", repo=checkout)
    message = capsys.readouterr().err
    assert "stale code: constant_features changed" in message
    assert f"runs {', '.join(stale_ids)}" in message
    assert json.loads((directory / "submission.json").read_text())["code_url"] == "https://example.org/m"


def test_a_submission_that_fails_its_check_leaves_the_earlier_one(mlflow_store, checkout):
    runs = [create_scored_run("tool", "trashnet", seed) for seed in range(3)]
    directory = wastebench.submit(runs[1].run_id[:8], repo=checkout)
    before = wastebench.path_digest(directory)
    runs[0].predictions.write_text(runs[0].predictions.read_text().replace(",glass\n", ",paper\n"))
    with pytest.raises(WastebenchError, match="the score"):
        wastebench.submit("tool", repo=checkout)
    assert wastebench.path_digest(directory) == before
    assert list(directory.parent.iterdir()) == [directory]


def test_compare_outside_a_clone_uses_the_installed_leaderboard(mlflow_store):
    local = create_scored_run("tool", "compostnet")
    (run,) = list_stored_runs()
    model = run.fingerprint.model.model_copy(update={"name": "random"})
    run.record.fingerprint = run.fingerprint.model_copy(update={"model": model})
    run.record.write(run.directory)
    (comparison,) = wastebench.compare("random", "random (submitted)")
    assert (comparison.entries, comparison.run_ids) == (("random", "random (submitted)"), ([local.run_id], []))
    assert comparison.metrics["accuracy"].difference < -0.2


def test_compare_rejects_operands_that_share_a_run_or_a_submission(mlflow_store):
    run_id, _ = (create_scored_run("tool", seed=seed).run_id for seed in range(2))
    for operands in (("tool", "tool"), (run_id, run_id[:8]), ("tool", run_id)):
        with pytest.raises(WastebenchError, match=f"both select run {run_id[:8]}"):
            wastebench.compare(*operands)
    with pytest.raises(WastebenchError, match="both select the submission random"):
        wastebench.compare("random", "random (submitted)")
    with pytest.raises(WastebenchError, match="has no submission of tool"):
        wastebench.compare("tool", "tool (submitted)")


def test_a_submission_on_other_datasets_hides_no_local_entry(mlflow_store):
    wastebench.evaluate("colour-rf", "demo", params={"trees": 2})
    create_scored_run("tool")
    assert [result.entries for result in wastebench.compare("colour-rf", "tool")] == [("colour-rf trees=2", "tool")]
