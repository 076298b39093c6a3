"""Checks across submissions: copied predictions, and changes to existing submissions."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ..utils.errors import WastebenchError, format_truncated_list
from ..utils.files import hash_bytes
from .checkout import Checkout
from .corrupted_predictions import get_corrupted_set_name
from .submission import BASELINE
from .verification import VerifiedSubmission, hash_submission, read_submission

SUBMISSIONS_PATH = "leaderboard/submissions"
LABELS_SOURCE = "the test labels"


def find_copied_predictions(submissions: Sequence[VerifiedSubmission]) -> list[str]:
    """Returns an error for each unreproduced submission with a seed that equals another's predictions or the labels."""
    sources: dict[tuple[str, str, str], list[str]] = {}
    for submission in sorted(submissions, key=lambda submission: not submission.is_reproduced):
        for results in submission.all_results:
            results_by_set = {results.test_set: results}
            if results.corrupted:
                results_by_set[get_corrupted_set_name(results.manifest)] = results.stack_corruptions()
            for set_name, set_results in results_by_set.items():
                labels = set_results.manifest.split_labels[set_results.test_set]
                sources.setdefault((results.dataset, set_name, _hash_classes(labels)), [LABELS_SOURCE])
                for digest in dict.fromkeys(map(_hash_classes, set_results.predicted_classes)):
                    sources.setdefault((results.dataset, set_name, digest), []).append(submission.name)
    unreproduced = {submission.name for submission in submissions if not submission.is_reproduced}
    errors: dict[str, str] = {}
    for (dataset, test_set, _), names in sources.items():
        for name in unreproduced.intersection(names).difference(errors):
            if other_name := next((other for other in names if other != name), None):
                errors[name] = (
                    f"{SUBMISSIONS_PATH}/{name}: same predictions as {other_name}, on {dataset} {test_set}. "
                    "If they are not a copy, a maintainer can verify them with --rerun."
                )
    return sorted(errors.values())


def _hash_classes(classes: Sequence[int] | np.ndarray) -> str:
    return hash_bytes(np.asarray(classes, np.int32).tobytes())


def find_forbidden_changes(
    checkout: Checkout, submissions: Sequence[VerifiedSubmission], base: str | Path, approved: bool
) -> list[str]:
    """Returns an error for each submission that changed since `base`. If `approved`, protects only the baseline."""
    baseline_datasets = {
        dataset for verified in submissions if verified.label == BASELINE for dataset in verified.submission.datasets
    }
    errors = []
    with _open_base_submissions(checkout, base) as base_submissions:
        for base_directory in sorted(base_submissions.glob("*/")):
            directory = checkout.submissions / base_directory.name
            if directory.is_dir() and hash_submission(directory) == hash_submission(base_directory):
                continue
            if not approved:
                change = "changed" if directory.is_dir() else "removed"
                errors.append(
                    f"{SUBMISSIONS_PATH}/{directory.name} is on the leaderboard, and was {change}. "
                    "That needs a maintainer's approval."
                )
            previous = read_submission(base_directory)
            if previous.label == BASELINE and (removed := sorted(previous.datasets.keys() - baseline_datasets)):
                errors.append(f"The baseline {BASELINE} can't be removed from {format_truncated_list(removed)}.")
    return errors


@contextmanager
def _open_base_submissions(checkout: Checkout, base: str | Path) -> Iterator[Path]:
    """Yields the submissions directory of `base`, which is a checkout or a git revision."""
    if (directory := Path(base, SUBMISSIONS_PATH)).is_dir():
        yield directory
        return
    archive = checkout.run_git("archive", "--format=zip", "--end-of-options", str(base), SUBMISSIONS_PATH)
    if archive is None:
        raise WastebenchError(f"--base {base} is neither a checkout nor a git revision with submissions.")
    with TemporaryDirectory() as temporary_directory, zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(temporary_directory)
        yield Path(temporary_directory, SUBMISSIONS_PATH)
