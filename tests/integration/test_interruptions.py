"""Recovery from real signals, a full disk and a stalled download."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pytest

from tests.helpers import (
    COMMAND,
    can_mount,
    encode_image,
    list_mlflow_runs,
    make_noise_image,
    read_event_log,
    run_cli,
    wait_until,
)
from wastebench.datasets.manifest import Manifest, Row
from wastebench.utils.files import hash_bytes


@pytest.fixture
def range_starts(install_plugin, event_log, tmp_path, monkeypatch):
    """Serves 400 images, and stalls halfway through the first request. Yields each request's Range offset."""
    archive, rows, offsets, shutdown_event = io.BytesIO(), [], [], threading.Event()
    with zipfile.ZipFile(archive, "w") as files:
        for index in range(400):
            files.writestr(name := f"{index}.png", data := encode_image(make_noise_image(index)))
            split = {3: "val", 5: "test"}.get(index % 7, "train")
            rows.append(Row(name, hash_bytes(data), "ab"[index % 2], split, name))
    (tmp_path / "manifest.csv").write_text(Manifest.from_rows(rows).text)
    body = archive.getvalue()

    class StallingHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            offsets.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", len(body) - start)
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
            self.end_headers()
            self.wfile.write(body[start:] if len(offsets) > 1 else body[: len(body) // 2])
            if len(offsets) == 1:
                shutdown_event.wait()

        def log_message(self, *_): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), StallingHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("SERVED_URL", f"http://127.0.0.1:{server.server_port}/images.zip")
        monkeypatch.setenv("SERVED_MANIFEST", str(tmp_path / "manifest.csv"))
        install_plugin("served_dataset")
        yield offsets
        shutdown_event.set()
        server.shutdown()


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_command_interrupted_at_every_stage_resumes_to_the_same_predictions(
    stop_signal, range_starts, mlflow_store, data_directory, event_log
):
    arguments = ("evaluate", "--model", "staged", "--dataset", "served", "--json")

    def has_halted():
        return read_event_log("halted") or any(file.stat().st_size for file in data_directory.glob("downloads/*/*/*"))

    for stage in ("fetching", "extraction", "training", "logging"):
        options = {"env": os.environ | {"HALT_AT": stage}, "stderr": subprocess.PIPE, "start_new_session": True}
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
        with subprocess.Popen([*COMMAND, *arguments], text=True, **options) as process:
            wait_until(has_halted if stage == "fetching" else lambda: read_event_log("halted"))
            # A terminal sends Ctrl-C to the whole group; `kill -9` leaves the worker an orphan.
            (os.killpg if stop_signal == signal.SIGINT else os.kill)(process.pid, stop_signal)
            stderr = process.communicate()[1]
        assert "Traceback" not in stderr
        assert process.returncode == (130 if stop_signal == signal.SIGINT else -9)
        wait_until(lambda: all(has_exited(int(pid)) for pid in read_event_log("halted")))
        (event_log / "halted").unlink(missing_ok=True)
        assert "FINISHED" not in [run.info.status for run in list_mlflow_runs()]

    (resumed,) = json.loads(run_cli(*arguments).stdout)
    assert range_starts[0] == 0 < range_starts[1]
    assert Counter(Counter(read_event_log("extracted")).values()) == {1: 400}
    assert read_event_log("epochs") == ["0:1", "0:2", "0:3"]
    assert [(run.info.run_id, run.info.status) for run in list_mlflow_runs()] == [(resumed["run_id"], "FINISHED")]

    for shard in data_directory.glob("cache/*/*.npz"):
        shard.write_bytes(shard.read_bytes()[:-50])
    (forced,) = json.loads(run_cli(*arguments, "--force").stdout)
    assert len(read_event_log("extracted")) == 800
    assert Path(forced["predictions"]).read_bytes() == Path(resumed["predictions"]).read_bytes()


FILL_DISK_SCRIPT = """
import json, os, shutil, subprocess, sys
from wastebench.utils.paths import get_data_directory
import wastebench

data_directory = get_data_directory()
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", data_directory], check=True)
shutil.copy(sys.argv[1], data_directory)
(first,) = wastebench.evaluate("random", "demo")
messages = []
for free in (0, 20_000, 50_000):  # so that it fails at a different write each time
    (data_directory / "filler").write_bytes(bytes(shutil.disk_usage(data_directory).free - free))
    command = [sys.executable, "-m", "wastebench", "evaluate", "--model=majority", "--dataset=demo", "--seeds=2"]
    completed = subprocess.run(command, capture_output=True, text=True)
    messages.append([completed.returncode, completed.stderr])
    (data_directory / "filler").unlink()
later = wastebench.evaluate(["random", "majority"], "demo")
print(json.dumps([messages, later[0].run_id == first.run_id, len(later)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not can_mount(), reason="needs a user namespace, to mount a small disk")
def test_full_disk_is_reported_and_loses_no_finished_run(data_directory, empty_mlflow_store):
    data_directory.mkdir()
    stdout = subprocess.check_output(
        ["unshare", "-rm", sys.executable, "-c", FILL_DISK_SCRIPT, empty_mlflow_store], text=True
    )
    failures, is_first_reused, result_count = json.loads(stdout)
    for status, message in failures:
        assert status == 1
        assert message.splitlines()[-1].startswith("error: A disk is full")
        assert "Traceback" not in message
    assert (is_first_reused, result_count) == (True, 2)
