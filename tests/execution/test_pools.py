import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

import wastebench
from tests.helpers import encode_image, make_noise_image, read_event_log, write_class_directories, write_file
from wastebench.datasets.options import DEFAULT_OPTIONS, DatasetOptions
from wastebench.execution.job import Job
from wastebench.execution.planning import plan_jobs
from wastebench.execution.pools import load_with_pools
from wastebench.execution.trial import train_and_predict
from wastebench.ingest.resolver import resolve_given_splits
from wastebench.runs.pools import read_pools
from wastebench.runs.storage import list_stored_runs
from wastebench.selection.entry_name import EntryName

GIVEN_COUNTS = {f"{split}/{label}": 4 for split in ("train", "val", "test") for label in ("glass", "metal")}


@pytest.fixture
def photos():
    write_class_directories(Path("photos"), GIVEN_COUNTS)
    return "./photos"


def list_selected_ids(dataset, pool):
    return {row.id for row in pool.select_rows(dataset.manifest)}


def make_frame(scene, frame, capture_time=""):
    """A JPEG of one scene's colours, with too much movement between frames for them to be duplicates."""
    tint = np.random.default_rng(scene).integers(40, 215, size=3)
    pixels = tint + (np.asarray(make_noise_image(1000 * scene + frame)) - 128.0) / 8
    exif = Image.Exif()
    if capture_time:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = capture_time
    return encode_image(Image.fromarray(pixels.astype(np.uint8)), "JPEG", exif=exif)


def test_copies_of_labeled_images_and_other_files_are_left_out(photos, capsys):
    new_files = write_class_directories(Path("inbox"), {".": 3, "may/week1": 2}, start=500)
    shutil.copy("photos/test/glass/0.png", "inbox/copy.png")
    shutil.copy("photos/train/glass/0.png", "inbox/known.png")
    write_file(Path("inbox/may/sent.jpg"), encode_image(ImageOps.mirror(Image.open("photos/val/metal/1.png")), "JPEG"))
    for name in ("clip.MP4", "may/clip.mp4", "broken.jpg", "labels.csv"):
        write_file(Path("inbox", name), b"no image")
    dataset, (pool,) = load_with_pools(photos, DEFAULT_OPTIONS, "inbox")
    assert list_selected_ids(dataset, pool) == {file.relative_to("inbox").as_posix() for file in new_files}
    summary = capsys.readouterr().err
    for text in ("2 .mp4, 1 .csv", "1 unreadable", "2 that duplicate a validation or", "1 that duplicate a training"):
        assert text in summary


@pytest.mark.parametrize(
    ("labeled_name", "unlabeled_name", "group_by"),
    [
        ("vid{scene}_{frame}.jpg", "may/vid{scene}_{frame}.jpg", None),
        ("vid{scene}/{frame}.jpg", "vid{scene}/{frame}.jpg", None),
        ("{frame}-bin{scene}.jpg", "{frame}-bin{scene}.jpg", r"bin(\d+)"),
        ("{random}.jpg", "{random}.jpg", None),
    ],
)
def test_frames_of_a_held_out_scene_are_left_out_in_every_fold(labeled_name, unlabeled_name, group_by):
    scenes = {}
    for scene in range(1, 15):
        for frame in range(5):
            is_labeled = frame < 2 and scene <= 12
            random = "".join(np.random.default_rng([scene, frame]).choice(list("abcdefgh"), 9))
            name = (labeled_name if is_labeled else unlabeled_name).format(scene=scene, frame=frame, random=random)
            name = f"{('glass', 'metal')[scene % 2]}/{name}" if is_labeled else name
            capture_time = f"2026:05:01 {scene:02}:00:{3 * frame:02}" if random in name else ""
            write_file(Path("photos" if is_labeled else "inbox", name), make_frame(scene, frame, capture_time))
            scenes[name] = scene
    dataset, (pool,) = load_with_pools("./photos", DatasetOptions(folds=3, group_by=group_by), "inbox")
    for fold in map(dataset.get_fold, range(3)):
        held_out_scenes = {scenes[row.id] for row in fold.manifest.rows if row.split != "train"}
        expected_ids = {row.id for row in pool.dataset.manifest.rows if scenes[row.id] not in held_out_scenes}
        selected_ids = list_selected_ids(fold, pool)
        assert selected_ids <= expected_ids
        assert len({scenes[name] for name in expected_ids - selected_ids}) <= 1  # scenes 7 and 8 have similar colours


def test_only_models_that_read_unlabeled_images_depend_on_them(photos, install_plugin):
    def list_keys(**options):
        jobs, _ = plan_jobs(["semi", "majority"], [photos], ["none"], {}, 1, "test", **options)
        return [job.fingerprint.key for job in jobs]

    install_plugin("pool_logger")
    files = write_class_directories(Path("inbox"), {".": 3}, start=500)
    keys = [list_keys(), list_keys(unlabeled="inbox")]
    assert list_keys(unlabeled="inbox") == keys[-1]
    write_file(files[0], make_noise_image(900))
    semi_keys, majority_keys = map(set, zip(*keys, list_keys(unlabeled="inbox"), strict=True))
    assert (len(semi_keys), len(majority_keys)) == (3, 1)


def test_map_pairs_of_extra_classes_leave_the_dataset_unchanged(capsys):
    plain = plan_jobs(["majority"], ["demo"], ["none"], {}, 1, "test", sample=30)[0][0]
    first, second = plain.dataset.manifest.class_names[:2]
    write_class_directories(Path("web"), {first.upper(): 2, "tin_cans": 3, "shoes": 4}, start=500)
    options = {"dataset_options": DatasetOptions(mapping={"Tin Cans": second}), "extra_train": ["./web"], "sample": 30}
    (job,), _ = plan_jobs(["majority"], ["demo"], ["none"], {}, 1, "test", **options)
    assert job.dataset.manifest == plain.dataset.manifest
    assert job.fingerprint.dataset_label == plain.fingerprint.dataset_label
    added_counts = np.bincount(job.get_training_images().labels) - np.bincount(plain.get_training_images().labels)
    assert added_counts[:2].tolist() == [2, 3]
    assert added_counts.sum() == 5
    assert "shoes (4)" in capsys.readouterr().err
    assert job.fingerprint.entry == "majority extra-train=web"
    for text in (job.fingerprint.entry, job.fingerprint.flags):
        assert EntryName.parse(text).params == job.fingerprint.params


def test_unusable_pools_are_rejected(photos):
    write_class_directories(Path("web"), {"tins": 2}, start=500)
    write_file(Path("videos/clip.mp4"), b"")
    for options, message in [
        ({"extra_train": ["./web"]}, r"none of the classes of photos \(glass, metal\).*tins \(2\)"),
        ({"unlabeled": "videos"}, "contains no images"),
        ({"unlabeled": "missing"}, "is not a directory or an archive"),
    ]:
        with pytest.raises(wastebench.WastebenchError, match=message):
            load_with_pools(photos, DEFAULT_OPTIONS, **options)
    with pytest.raises(wastebench.WastebenchError, match=r"no class 'tin'.*tins"):
        load_with_pools(photos, DatasetOptions(mapping={"tin": "metal"}), extra_train=["./web"])
    with pytest.raises(wastebench.WastebenchError, match="Pass --extra-train"):
        plan_jobs(["majority extra-train=web"], [photos], ["none"], {}, 1, "test")


def test_a_job_may_have_no_held_out_images(photos, install_plugin, event_log, tmp_path):
    install_plugin("pool_logger")
    entry = plan_jobs(["semi"], [photos], ["none"], {}, 1, "test")[0][0].entry
    trial = train_and_predict(Job(entry, resolve_given_splits("photos/train"), 0), tmp_path, lambda: None)
    assert (read_event_log("counts"), trial.probabilities) == (["8", "0"], {})


@pytest.mark.slow
def test_pools_reach_the_worker_and_count_as_training_data(photos, install_plugin, event_log, mlflow_store):
    install_plugin("pool_logger")
    unlabeled_files = write_class_directories(Path("inbox"), {".": 3}, start=500)
    extra_files = write_class_directories(Path("web"), {"glass": 2}, start=600)
    shutil.copy("photos/val/metal/0.png", "web/glass/copy.png")
    (result,) = wastebench.evaluate("semi", photos, unlabeled="inbox", extra_train="./web")
    assert (read_event_log("counts"), result.n_test) == (["10", "3"], 8)
    assert result.entry == "semi extra-train=web unlabeled-images=inbox"
    assert [pool.kind for pool in read_pools(list_stored_runs()[0].directory)] == ["extra-train", "unlabeled-images"]
    write_class_directories(Path("june"), {"glass": 2, "metal": 2}, start=700)
    shutil.copy(unlabeled_files[0], "june/glass/a.png")
    shutil.copy(extra_files[0], "june/glass/b.png")
    for directory in ("inbox", "web"):
        shutil.rmtree(directory)
    assert wastebench.test(result.entry, "./june")[0].n_test == 4
