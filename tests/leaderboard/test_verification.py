"""Submitting, verifying, ranking and comparing submissions."""

import gzip
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, write_file
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest
from wastebench.metrics.predictions import Predictions
from wastebench.utils.markdown import format_code_span

MANIFEST = Manifest.read(REPOSITORY_ROOT / "datasets/trashnet/manifest.csv")
LABELS = np.array(MANIFEST.split_labels["test"])
AUTHOR = "<img src=x> | [me](http://x) `@all`"


def create_scored_runs(model, accuracy, seeds, directory):
    for seed in seeds:
        rng = np.random.default_rng([seed, len(model)])
        predicted_classes = np.where(rng.random(len(LABELS)) < accuracy, LABELS, rng.integers(6, size=len(LABELS)))
        file = write_file(directory / "p.csv", Predictions(predicted_classes).to_csv(MANIFEST, "test").encode())
        wastebench.score(file, "trashnet", model=model, seed=seed, model_size_bytes=10 ** len(model), train_seconds=60)


@pytest.fixture(scope="module")
def submissions(tmp_path_factory, empty_mlflow_store):
    root = tmp_path_factory.mktemp("submitted")
    shutil.copytree(REPOSITORY_ROOT / "datasets", root / "datasets")
    shutil.copytree(REPOSITORY_ROOT / "leaderboard/submissions/random", root / "leaderboard/submissions/random")
    shutil.copy(empty_mlflow_store, root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WASTEBENCH_HOME", str(root))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        for model, accuracy in (("best", 0.9), ("close", 0.89), ("behind", 0.6)):
            create_scored_runs(model, accuracy, range(3), root)
            wastebench.submit(model, repo=root, author=AUTHOR)
    return root / "leaderboard/submissions"


@pytest.fixture
def populated_checkout(checkout, submissions):
    shutil.copytree(submissions, checkout / "leaderboard/submissions", dirs_exist_ok=True)
    return checkout


def test_the_repositorys_submissions_verify():
    assert wastebench.build_leaderboard(REPOSITORY_ROOT, check=True, submissions_only=True) > 0


def test_the_page_ranks_annotates_ties_and_keeps_names_as_text(populated_checkout):
    wastebench.build_leaderboard(populated_checkout)
    page = (populated_checkout / "leaderboard/README.md").read_text()
    section = page.partition("## trashnet")[2].partition("<details>")[0]
    rows = [line.split(" | ") for line in section.splitlines() if "](sub" in line]
    assert [row[1].split("`")[1] for row in rows][2:] == ["behind", "random"]
    assert ["≈" in row[0] for row in rows] == [False, True, False, False]
    assert all("?" in row[5] for row in rows)
    assert ["†" in row[5] for row in rows] == [True, True, True, False]
    assert format_code_span(AUTHOR) == r"`` <img src=x> \| [me](http://x) `@all` ``"
    assert page.count("<img src=x") == page.count(format_code_span(AUTHOR)) == 3
    assert "best" not in (populated_checkout / "README.md").read_text()  # only entries that maintainers ran
    plot = ElementTree.parse(populated_checkout / "leaderboard/plots/trashnet-test.svg")
    assert sum(group.get("id", "").startswith("point-") for group in plot.iterfind(".//{*}g")) == 6


def test_check_detects_an_edited_page_and_an_edited_or_outdated_plot(populated_checkout):
    wastebench.build_leaderboard(populated_checkout)
    page = (populated_checkout / "leaderboard/README.md").read_text()
    plot_file = populated_checkout / "leaderboard/plots/trashnet-test.svg"
    plot = plot_file.read_bytes()
    plot_file.write_bytes(plot.replace(b"random", b"edited"))
    with pytest.raises(WastebenchError, match=r"by hand: leaderboard/plots/trashnet-test\.svg\. Run"):
        wastebench.build_leaderboard(populated_checkout, check=True)
    wastebench.build_leaderboard(populated_checkout)
    assert plot_file.read_bytes() == plot
    assert wastebench.build_leaderboard(populated_checkout, check=True) == 4
    (populated_checkout / "leaderboard/README.md").write_text(page.replace("| 3 |", "| 1 |"))
    with pytest.raises(WastebenchError, match=r"Stale.*leaderboard/README\.md"):
        wastebench.build_leaderboard(populated_checkout, check=True)
    shutil.rmtree(populated_checkout / "leaderboard/submissions/behind")
    with pytest.raises(WastebenchError, match=r"Stale.*trashnet-test\.svg"):
        wastebench.build_leaderboard(populated_checkout, check=True)


def make_metadata_edit(change):
    def apply_edit(directory):
        content = json.loads((directory / "submission.json").read_text())
        change(content, content["datasets"]["trashnet"])
        (directory / "submission.json").write_text(json.dumps(content))

    return apply_edit


def make_predictions_edit(change):
    def apply_edit(directory):
        file = directory / "trashnet/test-seed1.csv.gz"
        file.write_bytes(
            gzip.compress("\n".join(change(gzip.decompress(file.read_bytes()).decode().splitlines())).encode())
        )

    return apply_edit


TAMPERING = {
    r"submission.json: the score accuracy of seed 2 is 0.99": make_metadata_edit(
        lambda _, dataset: dataset["runs"][2]["scores"]["test"].update(accuracy=0.99)
    ),
    r"submission.json: the score kappa of seed 0 is None": make_metadata_edit(
        lambda _, dataset: dataset["runs"][0]["scores"]["test"].pop("kappa")
    ),
    r"submission.json: .*finite": make_metadata_edit(
        lambda _, dataset: dataset["runs"][0]["scores"]["test"].update(kappa=float("nan"))
    ),
    r"submission.json: the manifest digest": make_metadata_edit(
        lambda _, dataset: dataset.update(manifest_digest="0" * 64)
    ),
    r"submission.json: trashnet has the seeds \[0, 1\]": make_metadata_edit(lambda _, dataset: dataset["runs"].pop()),
    r"submission.json: trashnet has the seeds \[0, 1, 7\]": make_metadata_edit(
        lambda _, dataset: dataset["runs"][2].update(seed=7)
    ),
    r"submission.json: code_url": make_metadata_edit(
        lambda submission, _: submission.update(code_url="javascript:alert(1)")
    ),
    r"submission.json: format": make_metadata_edit(lambda submission, _: submission.update(format=4)),
    r"seed1.csv.gz is missing 1 of the ids": make_predictions_edit(lambda rows: rows[:-1]),
    r"seed1.csv.gz, line \d+: the id 'x.jpg' is not": make_predictions_edit(lambda rows: [*rows, "x.jpg,glass"]),
    r"seed1.csv.gz, line \d+: the id .* is repeated": make_predictions_edit(lambda rows: [*rows, rows[1]]),
    r"seed1.csv.gz, line 2: the prediction 'wood' is not a class": make_predictions_edit(
        lambda rows: [rows[0], rows[1].split(",")[0] + ",wood", *rows[2:]]
    ),
    r"seed0.csv.gz exceeds the size limit": lambda directory: write_file(
        directory / "trashnet/test-seed0.csv.gz", bytes(2 * 10**6)
    ),
    r"seed0.csv.gz is missing": lambda directory: (directory / "trashnet/test-seed0.csv.gz").unlink(),
    r"setup.py does not belong": lambda directory: write_file(directory / "setup.py", b""),
    r"link is a symbolic link": lambda directory: (directory / "link").symlink_to(directory / "submission.json"),
}


@pytest.mark.parametrize("message", TAMPERING)
def test_the_check_names_the_file_and_the_cause(message, populated_checkout):
    TAMPERING[message](populated_checkout / "leaderboard/submissions/best")
    with pytest.raises(WastebenchError, match=f"^leaderboard/submissions/best/.*{message}"):
        wastebench.build_leaderboard(populated_checkout, check=True, submissions_only=True)


def test_submit_names_what_is_missing_and_protects_others_entries(mlflow_store, populated_checkout, tmp_path):
    create_scored_runs("best", 0.5, [0, 1, 3], tmp_path)
    with pytest.raises(WastebenchError, match="needs seeds 0 to 2"):
        wastebench.submit("best", repo=populated_checkout)
    create_scored_runs("best", 0.5, [2], tmp_path)
    with pytest.raises(WastebenchError, match="Pass --name"):
        wastebench.submit("best", repo=populated_checkout, author="another")
    directory = wastebench.submit("best", repo=populated_checkout, author="another", name="best-2")
    assert len(list(directory.glob("trashnet/*"))) == 4
    with pytest.raises(WastebenchError, match="wastebench evaluate --model colour-rf --param trees=9 --seeds 3"):
        wastebench.submit("colour-rf", params={"trees": "9"}, repo=populated_checkout)


def test_compare_agrees_with_the_page(mlflow_store, populated_checkout):
    (near,), (far,) = (wastebench.compare(other, "best", repo=populated_checkout) for other in ("close", "behind"))
    assert (near.metrics["f1_macro"].significant, far.metrics["f1_macro"].significant) == (False, True)
    low, high = far.metrics["accuracy"].interval
    assert low < (0.9 - 0.6) * 5 / 6 < high


def test_demo_runs_can_be_compared_but_not_submitted(mlflow_store, checkout):
    wastebench.evaluate("majority", "demo", augment=["flips", "marin"])
    with pytest.raises(WastebenchError, match="synthetic"):
        wastebench.submit("majority", augment="flips", repo=checkout)
    (comparison,) = wastebench.compare("majority --augment flips", "--model majority --augment marin")
    assert (comparison.metrics["accuracy"].difference, comparison.metrics["accuracy"].p) == (0, 1)
