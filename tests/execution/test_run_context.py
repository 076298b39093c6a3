import json
import os

from tests.helpers import create_cache
from wastebench.execution.run_context import RunContext
from wastebench.runs.record import EPOCHS_FILE


def start_attempt(run_directory):
    return RunContext("ab", run_directory, create_cache(run_directory / "cache"))


def test_an_epoch_is_logged_while_another_process_reads_the_log_on_windows(tmp_path, monkeypatch):
    run = start_attempt(tmp_path)
    run.log_epoch(1, loss=3)

    def deny_access(*paths, **options):
        raise PermissionError(13, "The process cannot access the file because it is being used by another process")

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "remove"):
            patch.setattr(os, name, deny_access)
        run.log_epoch(2, loss=2)
    assert run.epochs == [(1, {"loss": 3}), (2, {"loss": 2})]


def test_a_resumed_attempt_supersedes_later_epochs_and_skips_a_truncated_line(tmp_path):
    run = start_attempt(tmp_path)
    for epoch in (1, 2, 3, 4):
        run.log_epoch(epoch, loss=epoch)
    os.truncate(tmp_path / EPOCHS_FILE, (tmp_path / EPOCHS_FILE).stat().st_size - 5)
    resumed = start_attempt(tmp_path)
    assert [epoch for epoch, _ in resumed.epochs] == [1, 2, 3]
    resumed.log_epoch(2, loss=0)
    resumed.log_epoch(2, accuracy=1)
    assert resumed.epochs == [(1, {"loss": 1}), (2, {"loss": 0}), (2, {"accuracy": 1})]


def test_an_attempt_resumes_from_a_format_2_log(tmp_path):
    epochs = [{"epoch": epoch, "clock": "", "cost": [epoch], "metrics": {"loss": epoch}} for epoch in (1, 2, 3)]
    (tmp_path / "epochs.json").write_text(json.dumps(epochs))
    run = start_attempt(tmp_path)
    run.log_epoch(2, loss=0)
    assert run.epochs == [(1, {"loss": 1}), (2, {"loss": 0})]
