"""Builds and edits submissions in a test's checkout."""

import json
import shutil

import wastebench
from tests.helpers import REPOSITORY_ROOT, create_scored_run
from wastebench.leaderboard.checkout import Checkout
from wastebench.leaderboard.verification import RerunRecord, hash_submission, write_rerun_record

PUBLISHED_SUBMISSIONS = REPOSITORY_ROOT / "leaderboard/submissions"


def submit_scored_runs(root, model, accuracy, **options):
    for seed in range(3):
        create_scored_run(model, "trashnet", seed, accuracy)
    return wastebench.submit(model, repo=root, **options)


def record_rerun(root, directory):
    write_rerun_record(Checkout(root), directory.name, RerunRecord(digest=hash_submission(directory)))


def read_metadata(directory):
    return json.loads((directory / "submission.json").read_text())


def update_metadata(directory, **changes):
    (directory / "submission.json").write_text(json.dumps(read_metadata(directory) | changes))


def copy_baseline(root, name="random", dataset="trashnet"):
    """Copies the published baseline's results on `dataset`, and returns the new submission's directory."""
    directory = root / "leaderboard/submissions" / name
    shutil.copytree(PUBLISHED_SUBMISSIONS / "random" / dataset, directory / dataset)
    shutil.copy(PUBLISHED_SUBMISSIONS / "random/submission.json", directory)
    update_metadata(directory, datasets={dataset: read_metadata(directory)["datasets"][dataset]}, few_shot={})
    return directory
