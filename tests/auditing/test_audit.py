import json

import pytest
from PIL import Image, ImageOps

import wastebench
from tests.helpers import encode_image, make_noise_image, run_cli, write_class_directories, write_file
from wastebench.utils.files import hash_bytes


def test_reports_unreadable_images_duplicates_leaks_and_class_balance(tmp_path):
    write_class_directories(tmp_path / "d", {"Train/glass": 4, "Train/metal": 4, "TEST/glass": 1})
    write_file(tmp_path / "d/TEST/glass/exact.png", make_noise_image(0))
    write_file(
        tmp_path / "d/Train/glass/smaller.jpg", encode_image(make_noise_image(1).resize((60, 45)), "JPEG", quality=70)
    )
    write_file(tmp_path / "d/Train/metal/mirrored.png", ImageOps.mirror(make_noise_image(2)))
    write_file(tmp_path / "d/Train/metal/broken.jpg", b"not an image")
    report = json.loads(run_cli("datasets", "audit", tmp_path / "d", "--json").stdout)
    leak, conflict = ["TEST/glass/exact.png", "Train/glass/0.png"], ["Train/glass/2.png", "Train/metal/mirrored.png"]
    assert (report["images"], report["unreadable"]) == (13, ["Train/metal/broken.jpg"])
    assert report["duplicate_groups"] == [leak, ["Train/glass/1.png", "Train/glass/smaller.jpg"], conflict]
    assert (report["leaks"], report["conflicting_labels"]) == ([leak], [conflict])
    assert report["class_balance"] == {"test": {"glass": 2}, "train": {"glass": 5, "metal": 6}}
    assert Image.open(report["picture"]).width > 300


def test_reports_inferred_groups_that_span_the_given_split(tmp_path):
    names = [f"train/{'ab'[video % 2]}/vid{video}_frame{frame}" for video in range(6) for frame in (1, 2)]
    names += ["test/a/vid0_frame9", "test/b/other"]
    for seed, name in enumerate(names):
        write_file(tmp_path / f"d/{name}.png", make_noise_image(seed))
    report = wastebench.audit(tmp_path / "d")
    assert report.leaks == report.crossing_scenes == [["test/a/vid0_frame9.png", "train/a/vid0_frame1.png"]]
    assert (report.dependence["test"].fraction, report.dependence["test"].reason_counts) == (0.5, {"file names": 1})
    assert (len(report.scenes), wastebench.audit(tmp_path / "d", group_by="none").leaks) == (6, [])


def test_finds_the_leaks_in_the_real_sekar_sample(shared_data):
    root = shared_data / "sekar-sample"
    report = wastebench.audit(root)
    train_hashes = {hash_bytes(file.read_bytes()) for file in root.glob("DATASET/TRAIN/*/*")}
    duplicates = {
        file.relative_to(root).as_posix()
        for file in root.glob("DATASET/TEST/*/*")
        if hash_bytes(file.read_bytes()) in train_hashes
    }
    assert duplicates
    assert duplicates <= {name for names in report.leaks for name in names}


def test_score_reports_the_test_images_that_a_leak_does_not_affect(tmp_path):
    write_class_directories(tmp_path / "d", {"train/a": 8, "train/b": 8, "test/a": 2, "test/b": 2})
    for frame, split in enumerate(["train", "train", "test", "test"]):
        write_file(tmp_path / f"d/{split}/a/video1_frame{frame}.png", make_noise_image(100 + frame))
    ids = [file.relative_to(tmp_path / "d").as_posix() for file in tmp_path.glob("d/test/*/*")]
    predictions = write_file(tmp_path / "p.csv", "\n".join(["id,prediction", *(f"{name},a" for name in ids)]).encode())
    (result,) = wastebench.score(predictions, tmp_path / "d")
    assert (result.n_test, result.metrics["accuracy"]) == (6, pytest.approx(4 / 6))
    assert (result.unaffected.n, result.unaffected.metrics["accuracy"]) == (4, 0.5)
    assert "2 of 6 (33%): 2 by file names" in run_cli("datasets", "audit", tmp_path / "d").stdout
