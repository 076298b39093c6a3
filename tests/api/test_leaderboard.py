"""A maintainer's rerun of a submission."""

import re

import numpy as np
import pytest

import wastebench
from tests.helpers import write_file
from wastebench import WastebenchError
from wastebench.leaderboard.reruns import compute_score_tolerance, select_rerun_experiments
from wastebench.leaderboard.submission import Costs
from wastebench.leaderboard.verification import RerunRecord


@pytest.mark.slow
def test_a_rerun_verifies_a_submission_and_an_edit_invalidates_the_record(
    mlflow_store, synthetic_compostnet, checkout, tmp_path
):
    results = wastebench.evaluate("random", synthetic_compostnet, seeds=3)
    assert np.mean([result.metrics["accuracy"] for result in results if result.test_set == "test"]) == pytest.approx(
        1 / 4, abs=0.06
    )
    directory = wastebench.submit("random", repo=checkout)
    assert str(tmp_path) not in (directory / "submission.json").read_text()
    submitted_text = (directory / "submission.json").read_text()
    (directory / "submission.json").write_text(
        re.sub(r'"train_seconds": [\d.]+', '"train_seconds": 55.5', submitted_text)
    )
    wastebench.rerun("random", checkout, reuse=True)
    assert len(wastebench.list_runs()) == 3
    wastebench.rerun("random", checkout)
    assert len(wastebench.list_runs()) == 6
    write_file(directory / ".DS_Store", b"Finder")
    wastebench.build_leaderboard(checkout)
    assert "55.5" not in (checkout / "leaderboard/README.md").read_text()
    assert "compostnet: littered | [`random`]" in (checkout / "README.md").read_text()
    text = (directory / "submission.json").read_text()
    (directory / "submission.json").write_text(text.replace('"model": "random"', '"model": "majority"'))
    with pytest.raises(WastebenchError, match="disagrees"):
        wastebench.rerun("random", checkout)
    (directory / "submission.json").write_text(text + "\n")
    wastebench.build_leaderboard(checkout)
    assert "`random`" not in (checkout / "README.md").read_text()


def test_a_rerun_of_one_dataset_keeps_only_the_records_of_unchanged_datasets():
    costs = Costs(model_size_bytes=1, train_seconds=2, shared_cores=False, hardware="")
    previous, current = (
        RerunRecord(digest="", parts={"a": "1"}, costs={"a": costs}),
        RerunRecord(digest="", parts={"a": "1", "b": "2"}),
    )
    assert (select_rerun_experiments("entry", current, previous, ["b"]), current.costs) == (["b"], {"a": costs})
    assert select_rerun_experiments("entry", current, previous, []) == ["a", "b"]
    with pytest.raises(WastebenchError, match="results on a are not verified"):
        select_rerun_experiments("entry", RerunRecord(digest="", parts={"a": "edited", "b": "2"}), previous, ["b"])


def test_a_rerun_allows_a_few_images_on_a_small_set_and_a_point_on_a_large_one():
    assert [round(compute_score_tolerance([0.5] * 3, image_count) * image_count) for image_count in (113, 6000)] == [
        3,
        60,
    ]
    assert compute_score_tolerance([0.48, 0.5, 0.52], 6000) > 0.04
