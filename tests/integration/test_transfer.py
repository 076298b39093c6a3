"""`test` on other datasets, and `compare` on draws, corruptions and dataset versions."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import create_scored_run, make_noise_image, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.cli.main import main
from wastebench.datasets.image_index import PREVIEWS_FILE
from wastebench.selection.entry_name import EntryName
from wastebench.selection.query import to_run_reference

VIDEOS = range(1, 19)


def draw_frame(video, frame):
    """Frames of a video have the same colours in other positions, so they are similar but not duplicates."""
    palette = np.random.default_rng(video).integers(256, size=(3, 3), dtype=np.uint8)
    cells = np.random.default_rng([video, frame]).permutation(np.arange(192) % 3).reshape(12, 16)
    return Image.fromarray(palette[cells]).resize((128, 96), Image.Resampling.NEAREST)


def draw_noise(video, frame):
    return make_noise_image(1000 * video + frame)


def write_table(directory, videos, frames, group="vid_{}", name="{index}", draw=draw_noise):
    """Without `group`, the table has no group column."""
    rows = [["path", "label", "video"]]
    for index, (video, frame) in enumerate((video, frame) for video in videos for frame in frames):
        path = name.format(index=f"{directory.name}{index}", video=video, frame=frame) + ".png"
        write_file(directory / path, draw(video, frame))
        rows.append([path, "ab"[video % 2], group.format(video)])
    with (directory / "labels.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(row if group else row[:2] for row in rows)
    return directory / "labels.csv"


def find_excluded(training_table, test_table, **options):
    """Returns the reasons by id and the warnings, without training a model."""
    from wastebench.inference.leak_check import find_training_overlap
    from wastebench.ingest.resolver import resolve_as_test_set
    from wastebench.runs.storage import list_stored_runs

    create_scored_run("external", training_table)
    dataset = resolve_as_test_set(test_table)
    overlaps, warnings = find_training_overlap(dataset, dataset.manifest.rows, list_stored_runs()[0], **options)
    return {name: overlap.reason for name, overlap in overlaps.items()}, warnings


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [
        ({"group": "vid_{}"}, "group"),
        ({"group": "{}", "draw": draw_frame}, "group"),
        ({"group": "", "name": "vid_{video}_frame{frame}", "draw": draw_frame}, "name"),
        ({"group": "", "draw": draw_frame}, "similarity"),
        ({"group": "{}"}, None),
        ({"group": "", "name": "batch_{video}_{frame}"}, None),
    ],
)
def test_only_evidence_of_a_shared_group_excludes_images(tmp_path, options, expected_reason):
    training = write_table(tmp_path / "old", VIDEOS, range(3), **options)
    new = write_table(tmp_path / "new", [*VIDEOS, 50, 51], [7], **options)
    reasons, warnings = find_excluded(training, new, use_groups=True)
    assert set(reasons.values()) == ({expected_reason} if expected_reason else set())
    assert 12 <= len(reasons) < len(VIDEOS) or not expected_reason  # the test split's videos were not trained on
    assert not any(name.startswith(("new18", "new19", "vid_50", "vid_51")) for name in reasons)
    assert len(warnings) == (options == {"group": "{}"})


def test_detection_outlives_the_training_images(tmp_path):
    training = write_table(tmp_path / "old", VIDEOS, range(2))
    results = wastebench.evaluate("majority", training, seeds=2)
    directories = [result.predictions.parents[2] for result in results]
    assert (directories[0] / PREVIEWS_FILE).samefile(directories[1] / PREVIEWS_FILE)
    with (directories[0] / "manifest.csv").open() as stream:
        trained_ids = [row["id"] for row in csv.DictReader(stream) if row["split"] == "train"]
    new = write_table(tmp_path / "new", [*VIDEOS, 50, 51], [7])
    copy = Image.open(training.with_name(trained_ids[0])).transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((120, 90))
    copy.save(new.with_name("new19.png"))
    shutil.rmtree(training.parent)
    shutil.rmtree(directories[0].parents[2] / "datasets")

    tested = wastebench.test(results, new)
    assert sorted(result.seed for result in tested) == [0, 1]
    assert (tested[0].test_set, tested[0].warnings) == ("test", [])
    excluded = json.loads((tested[0].predictions.parents[1] / "transfer.json").read_text())["excluded"]
    assert excluded.pop("new19.png") == {"reason": "duplicate", "training_id": trained_ids[0]}
    assert tested[0].n_test == 19 - len(excluded) < 8
    assert wastebench.test(results[0], new, group_by="none")[0].n_test == 19


def test_splits_merges_and_corruptions(tmp_path, capsys):
    (trained,) = wastebench.evaluate("colour-rf", "demo", params={"trees": 5})
    site = tmp_path / "site"
    write_class_directories(site, {f"{split}/{name}": 6 for split in ("train", "test") for name in ("dry", "Peel")})
    merge = {name: "dry" for name in trained.per_class if name != "peel"}
    flags = [f"--merge={source}={target}" for source, target in merge.items()]
    assert main(["test", "colour-rf", "--dataset", str(site), *flags, "--json"]) == 0
    (pooled,) = json.loads(capsys.readouterr().out)
    assert (pooled["test_set"], pooled["n_test"], list(pooled["per_class"])) == ("all", 24, ["dry", "peel"])

    clean, *corrupted = wastebench.test(trained, site, split="test", merge=merge, corruptions=True)
    assert (clean.test_set, clean.n_test) == ("test", 12)
    assert corrupted[0].test_set.startswith("test+")
    with clean.predictions.open() as stream:
        row = next(csv.DictReader(stream))
    probabilities = wastebench.predict(trained.run_id, site / row["id"])[0]["probabilities"]
    assert float(row["p_dry"]) == pytest.approx(1 - probabilities["peel"], abs=1e-5)

    (listed,) = wastebench.list_runs(clean)
    assert listed["label"] == f"colour-rf trees=5 (trained on demo@{trained.dataset_version})"
    assert len(wastebench.list_runs("colour-rf (trained on demo)")) == 2
    with pytest.raises(WastebenchError, match="the model has no class 'botle'"):
        wastebench.test(trained, site, merge={"botle": "dry"})


def test_few_shot_draws_are_paired_and_never_replace_full_runs():
    forest = wastebench.evaluate("colour-rf", "demo", params={"trees": 2}, shots=[1, 2], seeds=3)
    wastebench.evaluate("majority", "demo", shots=[1, 2], seeds=2)
    comparisons = wastebench.compare("majority", "colour-rf", datasets=["demo"])
    assert [(item.shots, item.seeds, item.paired_draws) for item in comparisons] == [
        ((shots, shots), (2, 2), True) for shots in (1, 2)
    ]
    (comparison,) = wastebench.compare(*([result for result in forest if result.shots == shots] for shots in (1, 2)))
    assert (comparison.shots, comparison.seeds) == ((1, 2), (3, 3))
    assert len(wastebench.list_runs("colour-rf (2-shot)")) == 3
    with pytest.raises(WastebenchError, match="has only few-shot runs"):
        wastebench.export("majority")


def test_two_versions_are_compared_on_their_common_test_images(tmp_path):
    site = tmp_path / "site"
    files = write_class_directories(site, {"train/a": 8, "train/b": 8, "test/a": 6, "test/b": 6})
    old = create_scored_run("external", site, right=1)
    files[-1].rename(site / "train/b/moved.png")
    write_file(site / "test/a/added.png", make_noise_image(999))
    new = create_scored_run("external", site, right=0)
    for operands in ((old, new), ("external", "external")):
        (comparison,) = wastebench.compare(*operands)
        assert (comparison.n_test, comparison.second_dataset) == (11, f"site@{new.dataset_version}")
        assert (comparison.metrics["accuracy"].first, comparison.metrics["accuracy"].second) == pytest.approx(
            (1, 6 / 11)
        )


@pytest.mark.parametrize("label", ["m (5-shot)", "m c=1 +flip (16-shot) (trained on a (b)@v1)", "m (trained on x@v2)"])
def test_a_label_parses_back(label):
    assert EntryName.parse(label).label == label


@pytest.mark.parametrize("value", [[], 3, [{"run_id": "a", "entry": "a"}, {"run_id": "b", "entry": "b"}]])
def test_an_invalid_run_reference_is_rejected(value):
    with pytest.raises(WastebenchError, match="Expected"):
        to_run_reference(value)
