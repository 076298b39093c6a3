"""`plugin check`: tests a model against the contract, on a few synthetic images."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..datasets.demo import create_demo_dataset
from ..execution.job import Job, train_model
from ..execution.worker import Worker
from ..fingerprint.component import Component
from ..fingerprint.secret_values import resolve_params
from ..images.sequences import Images
from ..metrics.model_output import is_labels_only, predict_probabilities
from ..plugin_api.plugin_manager import get_plugin_manager
from ..plugin_api.specs import HeadSpec, ModelSpec
from ..runs.entry import ModelName, make_entries, resolve_model_spec
from ..utils.console import print_notice
from ..utils.errors import WastebenchError
from ..utils.files import remove_path
from ..utils.paths import get_state_directory

DEFAULT_BACKBONE = "mobilenetv2"  # for a head that is named alone
IMAGE_COUNT = 100
MAX_EPOCHS = 2
TOLERANCE = 1e-3
RELOAD_CHECK = "the saved directory alone gives the same predictions, in a new process"


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""


def check_plugin(model: ModelName, params: Mapping[str, Any] | None = None) -> list[Check]:
    """Runs the conformance checks. A model with an `epochs` parameter trains for 2, unless `params` sets it."""
    manager = get_plugin_manager()
    if isinstance(model, str) and not manager.get_provider(ModelSpec, model):
        head = model.replace("-", "_")  # as `plugin new` derives it from the project's name
        if manager.get_provider(HeadSpec, head):
            model = f"{DEFAULT_BACKBONE}-{head}"
            print_notice(f"Checking the head {head} as {model}.")
    spec = resolve_model_spec(model)
    effective_params = Component(spec, resolve_params(spec, params or {})).values
    default_params = {"epochs": MAX_EPOCHS} if "epochs" in effective_params else {}
    (entry,), _ = make_entries([spec], ["none"], {**default_params, **(params or {})})
    job, log = Job(entry, create_demo_dataset().sample(IMAGE_COUNT), seed=0), get_state_directory() / "plugin-check.log"
    remove_path(log)
    with TemporaryDirectory() as name, Worker() as training_worker, Worker() as loading_worker:
        scratch_directory = Path(name)
        loading_worker.submit(entry, _warm_up, job)
        try:
            checks, expected = training_worker.call(entry, log, check_training, job, scratch_directory)
        except WastebenchError as error:
            return [Check("trains, predicts and saves", False, f"{error} (log: {log})")]
        try:
            return [*checks, loading_worker.call(entry, log, check_saved, job, scratch_directory, expected)]
        except WastebenchError as error:
            return [*checks, Check(RELOAD_CHECK, False, f"{error} (log: {log})")]


def _warm_up(job: Job) -> None:
    job.dataset.store.open()


def _predict_probabilities(model: Any, job: Job, images: Images) -> np.ndarray:
    return predict_probabilities(model, images, job.dataset.manifest.class_names)


def _compare_probabilities(name: str, expected: np.ndarray, actual: np.ndarray, remedy: str) -> Check:
    max_difference = float(np.abs(expected - actual).max())
    return Check(
        name,
        max_difference <= TOLERANCE,
        f"probabilities differ by {max_difference:.3f}. {remedy}" if max_difference > TOLERANCE else "",
    )


def check_training(job: Job, scratch_directory: Path) -> tuple[list[Check], np.ndarray]:
    """Returns the training checks and the test probabilities. Only a copy of the saved model stays on disk."""
    work_directory = scratch_directory / "work"
    dataset = job.dataset
    images = dataset.get_images(dataset.get_shuffled_rows("test"))
    cache = job.create_cache(work_directory / "cache")
    model, _ = train_model(job, work_directory / "first", cache)
    (work_directory / "saved").mkdir()
    model.save(work_directory / "saved")
    expected = _predict_probabilities(model, job, images)
    _clear_cached_features(work_directory / "cache")  # cached features would hide a dependence on the batch
    unbatched = np.concatenate(
        [_predict_probabilities(model, job, images.take([index])) for index in range(len(images))]
    )
    rows = dataset.get_shuffled_rows("train")
    order_check = _check_class_order(
        np.array(dataset.manifest.get_labels(rows)), _predict_probabilities(model, job, dataset.get_images(rows))
    )
    _clear_cached_features(work_directory / "cache")
    retrained, _ = train_model(job, work_directory / "second", cache)
    checks = [
        Check("trains, predicts and saves", True),
        Check(f"returns a {'label' if is_labels_only(model) else 'row of probabilities'} for each image", True),
        order_check,
        _compare_probabilities(
            "the same seed gives the same predictions",
            expected,
            _predict_probabilities(retrained, job, images),
            "Seed every random number generator.",
        ),
        _compare_probabilities(
            "a prediction doesn't depend on the rest of the batch",
            expected,
            unbatched,
            "Don't use batch statistics at inference.",
        ),
    ]
    shutil.copytree(work_directory / "saved", scratch_directory / "moved", symlinks=True)
    remove_path(work_directory)
    return checks, expected


def _clear_cached_features(cache: Path) -> None:
    for shard in cache.glob("*/*.npz"):
        shard.unlink()


def _check_class_order(labels: np.ndarray, probabilities: np.ndarray) -> Check:
    """Fails if a permutation of the probability columns gives a much higher training accuracy."""
    name, class_count = "columns follow run.class_names", probabilities.shape[1]
    confusion = np.bincount(labels * class_count + probabilities.argmax(axis=1), minlength=class_count**2).reshape(
        class_count, class_count
    )
    accuracy = np.trace(confusion) / len(labels)
    best_accuracy = confusion[linear_sum_assignment(-confusion)].sum() / len(labels)
    if best_accuracy < 0.6:
        return Check(name, True, "inconclusive: the training accuracy is too low")
    if best_accuracy - accuracy > 0.2:
        return Check(
            name, False, f"training accuracy is {accuracy:.0%}, and {best_accuracy:.0%} with the columns reordered"
        )
    return Check(name, True)


def check_saved(job: Job, scratch_directory: Path, expected: np.ndarray) -> Check:
    """Checks that the copy of the saved model predicts the `expected` probabilities."""
    os.chdir(scratch_directory / "moved")
    model = job.entry.model.cls.load(scratch_directory / "moved")
    actual = _predict_probabilities(model, job, job.dataset.get_images(job.dataset.get_shuffled_rows("test")))
    return _compare_probabilities(RELOAD_CHECK, expected, actual, "Save all that `load` needs.")
