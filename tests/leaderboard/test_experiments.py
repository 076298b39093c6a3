"""Few-shot and corruption results as submissions."""

import gzip
import json
import re
import shutil

import numpy as np
import pytest
from sklearn.metrics import f1_score

import wastebench
from tests.helpers import REPOSITORY_ROOT, write_file
from tests.helpers.leaderboard import copy_baseline, read_metadata, update_metadata
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest
from wastebench.fingerprint.identity import ComponentFingerprint, Fingerprint, TrainingRun
from wastebench.images.corruptions import CORRUPTIONS
from wastebench.leaderboard.checkout import Checkout
from wastebench.leaderboard.ranking import rank_submissions
from wastebench.leaderboard.verification import verify_submissions
from wastebench.metrics.predictions import Predictions
from wastebench.metrics.scoring import compute_scores
from wastebench.runs.corruption_results import SAMPLE_FILE, draw_corruption_sample, get_corrupted_predictions_file
from wastebench.runs.record import RunRecord
from wastebench.runs.storage import create_attempt_directory, get_predictions_file

MANIFEST = Manifest.read(REPOSITORY_ROOT / "datasets/trashnet/manifest.csv")
SAMPLE = draw_corruption_sample(MANIFEST, "test")


def make_predictions(manifest, accuracy, *salt):
    labels, rng = np.array(manifest.split_labels["test"]), np.random.default_rng([round(1000 * accuracy), *salt])
    return Predictions(np.where(rng.random(len(labels)) < accuracy, labels, rng.integers(6, size=len(labels))))


def store_run(
    model, accuracy, seed, shots=None, corrupted_accuracy=None, pretraining="", teacher=None, **fingerprint_fields
):
    """Writes the files of a finished run on trashnet, without training."""
    fields = {"settings": {"teacher": teacher}, "nested": {"teacher": ({"name": teacher}, {"name": "none"})}}
    fingerprint = Fingerprint(
        model=ComponentFingerprint(name=model, **(fields if teacher else {})),
        augmentation=ComponentFingerprint(name="none"),
        dataset="trashnet",
        dataset_version="v1",
        manifest_digest=MANIFEST.digest,
        split="test",
        seed=seed,
        shots=shots,
        **fingerprint_fields,
    )
    directory = create_attempt_directory(fingerprint.key, MANIFEST)
    predictions = make_predictions(MANIFEST, accuracy, seed, shots or 0)
    write_file(get_predictions_file(directory, "test"), predictions.to_csv(MANIFEST, "test").encode())
    if corrupted_accuracy:
        for index, corruption in enumerate(CORRUPTIONS):
            text = make_predictions(SAMPLE, corrupted_accuracy, seed, index).to_csv(SAMPLE, "test")
            write_file(get_corrupted_predictions_file(directory, corruption), text.encode())
        write_file(directory / SAMPLE_FILE, SAMPLE.text.encode())
    RunRecord(
        fingerprint=fingerprint,
        registered_dataset=True,
        pretraining=pretraining,
        class_names=list(MANIFEST.class_names),
        scores={"test": compute_scores(MANIFEST.split_labels["test"], predictions, MANIFEST.class_names)},
        model_size_bytes=1000,
        train_seconds=1,
    ).write(directory)


def store_full_runs(model, accuracy, corrupted_accuracy=None, **fingerprint_fields):
    for seed in range(3):
        store_run(model, accuracy, seed, None, corrupted_accuracy, **fingerprint_fields)


def store_few_shot_runs(model, accuracy, seed_count=5):
    for shots in (1, 5, 16):
        for seed in range(seed_count):
            store_run(model, accuracy + shots / 100, seed, shots)


@pytest.fixture(scope="module")
def submitted_root(tmp_path_factory):
    """A checkout with three entries, which is also the data directory that holds their runs."""
    root = tmp_path_factory.mktemp("experiments")
    shutil.copytree(REPOSITORY_ROOT / "datasets/trashnet", root / "datasets/trashnet")
    copy_baseline(root)
    shutil.copy(REPOSITORY_ROOT / "leaderboard/references.bib", root / "leaderboard")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WASTEBENCH_HOME", str(root / "home"))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        for model, accuracy, corrupted_accuracy in (("best", 0.8, 0.4), ("close", 0.799, 0.701), ("robust", 0.6, 0.7)):
            store_full_runs(model, accuracy, corrupted_accuracy)
            store_few_shot_runs(model, accuracy - 0.2)
            wastebench.submit(model, repo=root, author="someone")
    return root


@pytest.fixture
def root(submitted_root, tmp_path):
    return shutil.copytree(submitted_root, tmp_path / "clone", ignore=shutil.ignore_patterns("home"))


def test_few_shot_and_corrupted_results_are_ranked_and_compared(root):
    (ranking,) = rank_submissions(Checkout(root), verify_submissions(Checkout(root)))
    assert list(ranking.few_shot) == [1, 5, 16]
    for rows in (ranking.few_shot[16].rows, ranking.robustness.rows):
        assert [row.is_tied_with_best for row in rows] == [False, True, False]
        assert all(row.f1_interval[0] < row.entry.f1_macro < row.f1_interval[1] for row in rows)
    assert (ranking.few_shot[16].entries[-1].name, ranking.robustness.entries[-1].name) == ("robust", "best")
    scores = [
        f1_score(SAMPLE.split_labels["test"], make_predictions(SAMPLE, 0.4, seed, index).classes, average="macro")
        for seed in range(3)
        for index in range(len(CORRUPTIONS))
    ]
    assert ranking.robustness.entries[-1].f1_macro == pytest.approx(np.mean(scores))
    *few_shot, full = wastebench.compare("best", "robust", repo=root)
    assert [(comparison.shots[0], comparison.paired_draws) for comparison in few_shot] == [
        (1, True),
        (5, True),
        (16, True),
    ]
    assert full.metrics["accuracy"].difference < 0 < full.corruptions["jpeg-1"]["accuracy"].difference


def test_the_page_and_a_report_show_submitted_few_shot_and_corrupted_results(root):
    wastebench.build_leaderboard(root)
    page = (root / "leaderboard/README.md").read_text()
    assert re.search(r"\| 16-shot \|\n.*\n.*\n.*\n\| 3 \| \[`robust`", page)
    assert re.search(r"\| dirty-lens \|\n.*\n.*\n.*\n\| 3 \| \[`best`", page)
    store_full_runs("mine", 0.7, 0.5)
    store_few_shot_runs("mine", 0.3, seed_count=2)
    sections = wastebench.report(repo=root).split("## ")
    for title in ("`trashnet: test, 5-shot`", "`trashnet: test, corrupted`"):
        (section,) = [section for section in sections if section.startswith(title)]
        assert "`mine" in section
        assert "`robust" in section
    text = wastebench.report("best", repo=root, summary=True)
    assert "16-shot Macro F1" in text
    assert "`motion-blur-2`" in text


def test_the_check_detects_edited_few_shot_and_corrupted_results(root):
    directory = root / "leaderboard/submissions/best"
    for name, message in (
        ("trashnet+5-shot/test-seed4.csv.gz", r"of seed 4 is .* trashnet\+5-shot/test-seed4"),
        ("trashnet/test+corruptions-seed1.csv.gz", "of seed 1 under motion-blur-1 is"),
    ):
        content = (directory / name).read_bytes()
        (directory / name).write_bytes(gzip.compress(gzip.decompress(content).replace(b",glass\n", b",metal\n")))
        with pytest.raises(WastebenchError, match=message):
            wastebench.build_leaderboard(root, check=True, submissions_only=True)
        (directory / name).write_bytes(content)
    few_shot = read_metadata(directory)["few_shot"]
    few_shot["trashnet"]["1"]["runs"].pop()
    update_metadata(directory, few_shot=few_shot)
    with pytest.raises(WastebenchError, match=r"trashnet\+1-shot has the seeds \[0, 1, 2, 3\]; it needs 0 to 4"):
        wastebench.build_leaderboard(root, check=True, submissions_only=True)


def test_copied_few_shot_predictions_are_rejected(root):
    original, copy = root / "leaderboard/submissions/best", root / "leaderboard/submissions/copy"
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("trashnet"))
    update_metadata(copy, model="copy", datasets={})
    with pytest.raises(WastebenchError, match="copy: same predictions as best"):
        wastebench.build_leaderboard(root, check=True, submissions_only=True)


def test_a_rerun_checks_few_shot_and_corrupted_results(root):
    store_full_runs("best", 0.8, 0.5)
    store_few_shot_runs("best", 0.6)
    with pytest.raises(WastebenchError, match=r"test\+corruptions accuracy: submitted 49.6%, rerun 59.1%"):
        wastebench.rerun("best", root, reuse=True)
    store_full_runs("best", 0.8, 0.4)
    assert "trashnet+16-shot size" in "".join(wastebench.rerun("best", root, datasets="trashnet", reuse=True))
    store_few_shot_runs("best", 0.55)
    with pytest.raises(WastebenchError, match="disagrees"):
        wastebench.rerun("best", root, reuse=True)


def test_submit_adds_complete_few_shot_runs_and_preserves_earlier_results(root):
    store_few_shot_runs("new", 0.3, seed_count=1)
    with pytest.raises(WastebenchError, match="--dataset trashnet --seeds 5 --shots 1,5,16"):
        wastebench.submit("new", repo=root)
    previous = read_metadata(root / "leaderboard/submissions/best")
    store_few_shot_runs("best", 0.3)
    current = read_metadata(wastebench.submit("best (5-shot)", repo=root, author="someone"))
    assert current["datasets"] == previous["datasets"]
    assert json.dumps(current["few_shot"]) != json.dumps(previous["few_shot"])


@pytest.mark.parametrize(
    "fields",
    [
        {"trained": TrainingRun(run_id="0" * 32, series="0", data="compostnet@v1")},
        {"pools": [{"kind": "unlabeled-images", "name": "inbox", "version": "0", "digest": "0"}]},
    ],
)
def test_weights_from_other_images_cannot_be_submitted(root, fields):
    store_full_runs("transferred", 0.9, **fields)
    with pytest.raises(WastebenchError, match="own training set alone"):
        wastebench.submit("transferred", repo=root)


def test_a_submission_lists_its_teachers_plugin(root, install_plugin):
    install_plugin("teacher_student")
    store_full_runs("distilled-1mb", 0.7, teacher="teacher")
    directory = wastebench.submit("distilled-1mb", repo=root, author="someone")
    assert read_metadata(directory)["plugins"] == ["teacher_student 1"]


def test_a_submission_discloses_its_teachers_pretraining(root):
    store_full_runs("student", 0.7, pretraining="none; teacher large: WebLI")
    for given, expected in ((None, "none; teacher large: WebLI"), ("COCO", "COCO; teacher large: WebLI")):
        directory = wastebench.submit("student", repo=root, author="someone", pretraining=given)
        assert read_metadata(directory)["pretraining"] == expected


@pytest.mark.parametrize(
    ("pretraining", "dataset", "is_rejected"),
    [
        ("ImageNet, then TrashNet", "compostnet", True),
        ("RealWaste", "wild", True),
        ("wild", "compostnet", False),
    ],
)
def test_weights_trained_on_an_entered_test_set_are_rejected(checkout, pretraining, dataset, is_rejected):
    directory = copy_baseline(checkout, dataset=dataset)
    update_metadata(directory, pretraining=pretraining)
    if is_rejected:
        with pytest.raises(WastebenchError, match=f"can't be entered on {dataset}"):
            verify_submissions(Checkout(checkout), datasets=())
    else:
        assert len(verify_submissions(Checkout(checkout), datasets=())) == 1
