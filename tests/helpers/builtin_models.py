"""Trains built-in models at a small size."""

import wastebench
from tests.helpers import (
    create_cache,
)
from wastebench.authoring.conformance import check_saved, check_training
from wastebench.datasets.demo import create_demo_dataset
from wastebench.execution.job import Job, train_model
from wastebench.plugin_api.parameters import get_parameters
from wastebench.plugin_api.plugin_manager import get_plugin_manager
from wastebench.runs.entry import make_entries

SMALL_PARAMS = {"epochs": 1, "size": 64, "width": 32, "height": 32, "trees": 10, "teacher": "colour-rf trees=10"}


def create_job(model, augment="none", seed=0, **params):
    spec = (
        get_plugin_manager().find_spec(wastebench.ModelSpec, model)
        if isinstance(model, str)
        else wastebench.ModelSpec("custom", model)
    )
    defaults = {name: value for name, value in SMALL_PARAMS.items() if name in get_parameters(spec)}
    (entry,), _ = make_entries([spec], [augment], defaults | params)
    return Job(entry, create_demo_dataset().sample(40), seed)


def assert_conforms(job, directory):
    checks, expected = check_training(job, directory)
    assert [check for check in [*checks, check_saved(job, directory, expected)] if not check.passed] == []


def predict_test_split(job, directory, method="predict_proba"):
    model, _ = train_model(job, directory, create_cache(directory.parent / "cache"))
    return getattr(model, method)(job.dataset.get_images(job.dataset.get_shuffled_rows("test")))


def evaluate_accuracies(models, dataset, **params):
    return [result.metrics["accuracy"] for result in wastebench.evaluate(models, [dataset], params=params)]
