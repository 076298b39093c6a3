"""The checks that a pull request to the leaderboard must pass."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import wastebench
from tests.helpers import REPOSITORY_ROOT
from tests.helpers.leaderboard import (
    copy_baseline,
    record_rerun,
    submit_scored_runs,
    update_metadata,
)
from wastebench import WastebenchError


def run_git(root, *arguments):
    subprocess.run(
        ["git", "-c", "user.name=T", "-c", "user.email=t@example.org", *arguments],
        cwd=root,
        check=True,
        capture_output=True,
    )


@pytest.fixture
def repository(mlflow_store, checkout):
    """A git repository with two verified submissions, on trashnet only."""
    baseline = copy_baseline(checkout)
    for other in checkout.glob("datasets/*/"):
        if other.name != "trashnet":
            shutil.rmtree(other)
    for directory in (baseline, submit_scored_runs(checkout, "honest", 0.8, author="Them")):
        record_rerun(checkout, directory)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run_git(checkout, *arguments)
    return checkout


def check_submissions(repository, **options):
    return wastebench.build_leaderboard(repository, check=True, submissions_only=True, base="HEAD", **options)


def test_changing_or_removing_a_submission_needs_approval(repository):
    submissions = repository / "leaderboard/submissions"
    submit_scored_runs(repository, "new", 0.5)
    (submissions / "honest/trashnet/.DS_Store").touch()
    assert check_submissions(repository) == 3
    update_metadata(submissions / "honest", author="Me")
    with pytest.raises(WastebenchError, match="honest is on the leaderboard, and was changed"):
        check_submissions(repository)
    shutil.rmtree(submissions / "honest")
    with pytest.raises(WastebenchError, match="honest is on the leaderboard, and was removed"):
        check_submissions(repository)
    assert check_submissions(repository, approved=True) == 2


def test_the_baseline_cannot_be_removed_even_with_approval(repository):
    shutil.rmtree(repository / "leaderboard/submissions/random")
    with pytest.raises(WastebenchError, match=r"^The baseline random can't be removed from trashnet"):
        check_submissions(repository, approved=True)


def test_an_unknown_base_is_rejected(repository):
    with pytest.raises(WastebenchError, match="neither a checkout nor a git revision"):
        wastebench.build_leaderboard(repository, base="--output=stray")


def test_copied_predictions_and_the_labels_are_rejected_until_a_rerun_verifies_them(repository):
    copy = shutil.copytree(repository / "leaderboard/submissions/honest", repository / "leaderboard/submissions/a-copy")
    update_metadata(copy, model="tiny")
    perfect = submit_scored_runs(repository, "perfect", 1)
    with pytest.raises(WastebenchError) as raised:
        check_submissions(repository)
    assert re.findall(r"(\S+): same predictions as (.+?),", str(raised.value)) == [
        ("leaderboard/submissions/a-copy", "honest"),
        ("leaderboard/submissions/perfect", "the test labels"),
    ]
    record_rerun(repository, copy)
    record_rerun(repository, perfect)
    assert check_submissions(repository) == 4


def test_an_unverified_entry_neither_hides_nor_outranks_a_verified_one(repository):
    update_metadata(submit_scored_runs(repository, "cheat", 0.99), model="honest")
    wastebench.build_leaderboard(repository)
    verified, _, unverified = (
        (repository / "leaderboard/README.md").read_text().partition("## trashnet")[2].partition("Not verified")
    )
    assert re.findall(r"^\| (\d).*`(\w+)`", verified, re.MULTILINE) == [("1", "honest"), ("2", "random")]
    assert "Other heads" not in verified
    assert "submissions/cheat/" in unverified


def test_authors_correct_their_uncommitted_entry_and_no_other(repository):
    directory = submit_scored_runs(repository, "mine", 0.5, author="Typo")
    for options in ({"author": "Me"}, {"pretraining": "none"}):
        wastebench.submit("mine", repo=repository, **options)
    assert json.loads((directory / "submission.json").read_text())["author"] == "Me"
    with pytest.raises(WastebenchError, match="holds honest by Them"):
        wastebench.submit("honest", repo=repository, author="Me")


def test_an_old_versions_submissions_keep_a_separate_table(repository):
    directory = repository / "datasets/trashnet"
    shutil.copy(directory / "manifest.csv", directory / "manifest-v1.csv")
    (directory / "manifest.csv").write_text(
        "".join((directory / "manifest.csv").read_text().splitlines(keepends=True)[:-1])
    )
    (directory / "sources.toml").write_text(
        (directory / "sources.toml").read_text().replace("version = 1", "version = 2")
    )
    assert wastebench.build_leaderboard(repository) == 2
    page = (repository / "leaderboard/README.md").read_text()
    assert re.findall("^## trashnet.*", page, re.MULTILINE) == ["## trashnet@v1: test"]
    assert wastebench.compare("random", "honest (submitted)", repo=repository)[0].dataset_version == "v1"


BLOCKED_IMPORTS_SCRIPT = """
import sys
class ImportBlocker:
    def find_spec(name, *_):
        if name in sys.argv[1:]:
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker)
from wastebench.cli.main import main
sys.exit(main(["leaderboard", "--base=HEAD"]))
"""


def test_the_check_imports_only_what_its_requirements_install(repository):
    lines = (REPOSITORY_ROOT / "leaderboard/requirements.txt").read_text().splitlines()
    pending, allowed = [line for line in lines if not line.startswith("#")], {"wastebench"}
    while pending:
        if (name := canonicalize_name(pending.pop())) not in allowed:
            allowed.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            pending += [
                requirement.name
                for requirement in requirements
                if not requirement.marker or requirement.marker.evaluate({"extra": ""})
            ]
    blocked_modules = [
        module
        for module, names in metadata.packages_distributions().items()
        if allowed.isdisjoint(map(canonicalize_name, names))
    ]
    assert "tensorflow" in blocked_modules
    process = subprocess.run(
        [sys.executable, "-c", BLOCKED_IMPORTS_SCRIPT, *set(blocked_modules) - {"__pycache__"}],
        cwd=repository,
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.stdout.startswith("2 submissions verified"), process.stderr
