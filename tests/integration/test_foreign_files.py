"""No command deletes or replaces a file that wastebench didn't write."""

import os
import tarfile
import uuid
from pathlib import Path

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run, make_manifest, write_class_directories, write_file
from wastebench.cli.main import main
from wastebench.datasets import imagefolder_export
from wastebench.runs import storage

DEAD_PID = 999_999_999
# Names that a project may have, and that resemble wastebench's.
FOREIGN_PATHS = (
    "audit.log",
    "cluster.log",
    "plugin-check.log",
    "saved-model.log",
    "mlflow.db-backup",
    "cache/embeddings/train.npy",
    "cache/embeddings/key.json",
    "cache/507f1f77bcf86cd799439011/vectors.npy",
    "cache/run-1/state",
    "cache/photos-2024/1.jpg",
    "datasets/own/kitchen/manifest.csv",
    "datasets/own/507f1f77bcf86cd799439011/manifest.csv",
    "datasets/train.arrow",
    "downloads/archive.zip",
    "leases/office.txt",
    "leases/office.lock",
    "mlartifacts/1/model.pkl",
    "pictures/holiday.jpg",
    "pictures/labels-202401011200.jpg",
    "runs/yolo/1/best.pt",
    "runs/yolo/2/artifacts/result.json",
    f".partial-{DEAD_PID}-thesis.tex",
    f"notes/.partial-{DEAD_PID}-draft.txt",
    f"cache/embeddings/.partial-{DEAD_PID}-train.npy",
    "exported/.partial-export/notes.txt",
    "labels.csv",
    "thesis.tex",
    "paper-references.bib",
    "report.md",
    "sheet.jpg",
    "pairs-labels.jpg",
    "my-plugin/setup.py",
    "leaderboard/plots/diagram.svg",
)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def create_foreign_files(directory):
    files = [write_file(directory / name, f"user's {name}".encode()) for name in FOREIGN_PATHS]
    files += write_class_directories(directory / "pictures", {"glass": 8, "paper": 8})
    files.append(write_file(directory / "pictures/paper/duplicate.png", files[-1].read_bytes()))
    for file in files:
        os.utime(file, (0, 0))
    return {file: file.read_bytes() for file in files}


@pytest.mark.slow
def test_every_command_leaves_foreign_files_unchanged(checkout, install_plugin, monkeypatch, capsys):
    """One project directory is the working directory, the data directory, and the parent of each --out."""
    install_plugin("mean_color")
    monkeypatch.setenv("WASTEBENCH_HOME", str(project := Path.cwd()))
    expected = create_foreign_files(project) | create_foreign_files(checkout)

    def run_command(command, expected_error=None):
        status, errors = main(command.split()), capsys.readouterr().err
        assert status == (1 if expected_error else 0), f"{command}: {errors}"
        assert (expected_error or "") in errors
        assert "Skipped a run" not in errors
        changed = [file for file, content in expected.items() if not file.exists() or file.read_bytes() != content]
        assert not changed, command

    run_command("cache --prune --checkpoints")
    assert sum(wastebench.disk_use().values()) == 0
    run_command("evaluate --model mean-color --dataset pictures")
    for command, expected_error in {
        "predict mean-color pictures/glass --out labels.csv": "labels.csv exists",
        "report --out thesis.tex": "thesis.tex exists",
        "report --out paper.tex": "paper-references.bib exists",
        "report --out .": "report.md exists",
        "datasets show pictures --out sheet.jpg": "sheet.jpg exists",
        "datasets audit pictures --out sheet.jpg": "sheet.jpg exists",
        "datasets audit pictures --labels --model mean-color --out pairs.jpg": "pairs-labels.jpg exists",
        "datasets export demo .": "not an empty directory",
        "datasets export demo exported": "not an empty directory",
        "export mean-color --out labels.csv": "labels.csv is a file",
        "plugin new my-plugin": "exists already",
    }.items():
        before = set(project.iterdir()) | {project / ".wastebench"}
        run_command(command, expected_error)
        assert set(project.iterdir()) <= before, command
    for command in 2 * [
        "predict mean-color pictures/glass --out new.csv",
        "report --out new.md",
        "datasets show pictures",
        "datasets show pictures --out pictures/new.jpg",
        "datasets audit pictures",
    ]:
        run_command(command)
    for command in (
        "datasets audit pictures --labels --model mean-color --out new.png",
        "datasets fetch demo",
        "datasets export demo new-export",
        "test mean-color --dataset new-export/test --map bottle=glass --skip-unmatched",
        "plugin new new-plugin",
        "plugin check mean-color",
        "leaderboard --repo ../clone",
        "runs --sync",
        "cache --prune --checkpoints",
    ):
        run_command(command)
    assert len(wastebench.list_runs()) == 2
    assert {file.name for file in project.glob("pictures/*.jpg")} == {
        "holiday.jpg",
        "labels-202401011200.jpg",
        "new.jpg",
    }


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("report --out paper.tex", ["paper.tex", "paper-references.bib"]),
        ("datasets show pictures --out sheet.jpg", ["sheet.jpg"]),
        ("datasets audit pictures --out sheet.jpg", ["sheet.jpg"]),
    ],
)
def test_overwrite_replaces_only_the_outputs(command, names, mlflow_store):
    create_scored_run("baseline")
    expected = create_foreign_files(Path()) | {write_file(Path("paper.tex"), b"draft"): b"draft"}
    assert main([*command.split(), "--overwrite"]) == 0
    assert {file.name for file, content in expected.items() if file.read_bytes() != content} == set(names)


def test_report_accepts_one_dataset_name(mlflow_store):
    create_scored_run("baseline")
    assert wastebench.report(datasets="demo") == wastebench.report(datasets=["demo"])


def test_an_image_output_with_an_unknown_suffix_is_rejected_before_the_dataset_is_read():
    for function, keyword in ((wastebench.audit, "picture"), (wastebench.show_dataset, "file")):
        with pytest.raises(wastebench.WastebenchError, match=r"Use \.jpg or \.png"):
            function("absent", **{keyword: Path("sheet.txt")})


def test_prune_removes_what_earlier_releases_wrote(data_directory):
    key = "0123456789abcdef01234567"
    for name in (
        f"cache/{key}/key.json",
        f"cache/scored-{key}/artifacts/result.json",
        f"cache/given-{key[:16]}/weights.h5",
        *(f"cache/{prefix}-{uuid.uuid4().hex}/file" for prefix in ("run", "photos", "unpacking")),
        f"datasets/own/{key}/images.arrow",
        f"datasets/.partial-{DEAD_PID}-sekar-{key[:12]}.arrow",
        f"runs/{key}/1799084371858845059/log.txt",
        f"pictures/audit-{key[:12]}.jpg",
        f"leases/{uuid.uuid4().hex}.txt",
        f".partial-{DEAD_PID}-mlflow.db",
    ):
        write_file(data_directory / name, b"0123456789")
    assert wastebench.prune() == 100  # the last two are outside the areas of disk_use
    assert not any(read_files(data_directory).values())


def test_prune_keeps_the_finished_runs_of_format_1(data_directory):
    with tarfile.open(REPOSITORY_ROOT / "tests/data/format-1-home.tar.xz") as archive:
        archive.extractall(data_directory)
    expected = read_files(data_directory / "runs")
    wastebench.prune(checkpoints=True)
    assert expected.items() <= read_files(data_directory / "runs").items()
    assert wastebench.disk_use()["runs"] >= sum(map(len, expected.values()))


@pytest.mark.parametrize("state_file", ["checkpoints/state", "folds/0/trial.pickle"])
def test_prune_keeps_the_attempt_that_a_run_resumes_from(state_file, capsys):
    manifest = make_manifest("ab")
    superseded, newest, failed = (storage.create_attempt_directory(digit * 24, manifest) for digit in "001")
    for attempt in (superseded, newest):
        write_file(attempt / state_file, b"epoch 2")
    (failed / "checkpoints").mkdir()
    assert main(["cache", "--prune"]) == 0
    assert "--checkpoints" in capsys.readouterr().err
    assert [attempt.exists() for attempt in (superseded, newest, failed)] == [False, True, False]
    assert storage.create_attempt_directory("0" * 24, manifest, resume=True) == newest
    assert main(["cache", "--prune", "--checkpoints"]) == 0
    assert not newest.exists()


def test_overlapping_dataset_exports_do_not_mix(monkeypatch, tmp_path):
    write_class_directories(tmp_path / "other", {"a": 5, "b": 5})
    map_in_threads, expected = imagefolder_export.map_in_threads, {}

    def export_other_dataset_first(function, rows):
        monkeypatch.setattr(imagefolder_export, "map_in_threads", map_in_threads)
        wastebench.export_dataset(tmp_path / "other", "out")
        expected.update(read_files(Path("out")))
        return map_in_threads(function, rows)

    monkeypatch.setattr(imagefolder_export, "map_in_threads", export_other_dataset_first)
    with pytest.raises(wastebench.WastebenchError, match="not an empty directory"):
        wastebench.export_dataset("demo", "out")
    assert len(expected) == 10
    assert read_files(Path("out")) == expected


def test_leaderboard_removes_only_its_own_stale_plots(checkout):
    generated = next(REPOSITORY_ROOT.glob("leaderboard/plots/*.svg")).read_bytes()
    stale = write_file(checkout / "leaderboard/plots/retired-test.svg", generated)
    foreign = write_file(checkout / "leaderboard/plots/diagram.svg", b'<svg xmlns="http://www.w3.org/2000/svg"/>')
    wastebench.build_leaderboard(checkout)
    assert (stale.exists(), foreign.exists()) == (False, True)


def test_submit_keeps_a_file_that_the_user_added_to_a_submission(mlflow_store, checkout):
    for seed in range(3):
        create_scored_run("baseline", "trashnet", seed)
    wastebench.submit("baseline", repo=checkout, author="author")
    notes = write_file(checkout / "leaderboard/submissions/baseline/notes.txt", b"user's notes")
    with pytest.raises(wastebench.WastebenchError, match=r"notes\.txt does not belong"):
        wastebench.submit("baseline", repo=checkout, author="author")
    assert notes.read_bytes() == b"user's notes"
