import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import wastebench
from wastebench.cache.feature_cache import DiskCache
from wastebench.datasets.manifest import Manifest, Row
from wastebench.datasets.options import DEFAULT_OPTIONS
from wastebench.metrics.predictions import Predictions
from wastebench.runs.record import read_epochs
from wastebench.selection.dataset_lookup import lookup_dataset
from wastebench.tracking.store import get_tracking_uri
from wastebench.utils.files import hash_json

REPOSITORY_ROOT = Path(__file__).parents[2]
SHARED_DATA = REPOSITORY_ROOT.parent / "shared/data"
PLUGIN_FIXTURES = REPOSITORY_ROOT / "tests/fixtures/plugins"
COMMAND = [sys.executable, "-m", "wastebench"]


def read_event_log(name):
    file = Path(os.environ["RECORDS"]) / name
    return file.read_text().split() if file.exists() else []


def can_mount():
    """Whether a test may have a private file system, as Linux allows in a user namespace."""
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", tempfile.gettempdir()]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True, check=False).returncode == 0


def run_cli(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def make_noise_image(seed, size=(96, 72)):
    """Smooth noise, dissimilar for every seed."""
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_image(image, image_format="PNG", **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def write_file(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else encode_image(content))
    return file


def write_class_directories(root, counts, start=0):
    """`counts` maps directories to numbers of distinct images."""
    seeds = iter(range(start, 10**6))
    return [
        write_file(root / directory / f"{index}.png", make_noise_image(next(seeds)))
        for directory, count in counts.items()
        for index in range(count)
    ]


def make_manifest(labels, groups=None):
    return Manifest.from_rows(
        Row(f"{index:04}.jpg", f"h{index}", label, "test", str(groups[index] if groups else index))
        for index, label in enumerate(labels)
    )


def list_mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient(get_tracking_uri())
    return client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def create_cache(directory=None, code="test"):
    """A cache like the one that a model receives as `run.cache`."""
    scope = SimpleNamespace(
        cache_key=lambda key, shared: hash_json(key, repr(shared or code))[:24], is_current=lambda: True
    )
    return DiskCache(scope, directory)


def list_logged_epochs(directory):
    return [epoch["epoch"] for epoch in read_epochs(directory)]


def create_scored_run(model, dataset="demo", seed=0, right=0.5, reading=DEFAULT_OPTIONS):
    """Stores a run of synthetic predictions with `score`, which needs no worker process."""
    manifest = lookup_dataset(dataset, reading).manifest
    labels = np.array(manifest.split_labels["test"])
    predicted = np.where(np.random.default_rng(seed).random(len(labels)) < right, labels, 0)
    file = write_file(Path("predictions.csv"), Predictions(predicted).to_csv(manifest, "test").encode())
    options = {name: value for name, value in vars(reading).items() if value}
    return wastebench.score(file, dataset, model=model, seed=seed, **options)[0]


def skip_unless_ci(error):
    """Skips a test whose weights can't be downloaded, except in CI, where a skip would go unnoticed."""
    if "Can't download" not in str(error) or os.environ.get("CI"):
        raise error
    pytest.skip(str(error))
