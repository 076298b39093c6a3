import shutil
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image

import wastebench
from tests.helpers import encode_image, make_noise_image, write_class_directories, write_file
from wastebench import WastebenchError
from wastebench.curation.marine import get_video_name
from wastebench.datasets.options import DatasetOptions
from wastebench.ingest.resolver import resolve_as_test_set, resolve_dataset

VIDEO_COUNT, FRAME_COUNT = 12, 4


def make_unrelated_frame(video, frame):
    return make_noise_image(video * FRAME_COUNT + frame)


def make_panning_frame(video, frame):
    colour = tuple(np.random.default_rng(video).integers(256, size=3).tolist())
    scene = Image.blend(make_noise_image(video, (200, 150)), Image.new("RGB", (200, 150), colour), 0.6)
    return scene.crop((3 * frame, 0, 180 + 3 * frame, 150))


def write_videos(root, template, make_frame=make_unrelated_frame, with_exif=False):
    """Return the paths of each video's frames, which `template` names."""
    videos = []
    for video in range(VIDEO_COUNT):
        videos.append([])
        for frame in range(FRAME_COUNT):
            time, tags = datetime(2024, 5, 1) + timedelta(minutes=10 * video, seconds=2 * frame), Image.Exif()
            if with_exif:
                tags.get_ifd(0x8769)[0x9003] = f"{time:%Y:%m:%d %H:%M:%S}"
            number = video * FRAME_COUNT + frame
            name = template.format(
                c="ab"[video % 2], s=video, f=frame, n=number, t=time, w=chr(97 + video) * 3, x=number * 29 % 48
            )
            write_file(root / f"{name}.png", encode_image(make_frame(video, frame), exif=tags.tobytes()))
            videos[-1].append(f"{name}.png")
    return sorted(map(sorted, videos))


def list_groups(root, group_by=None):
    ids_by_group = {}
    for row in resolve_dataset(root, DatasetOptions(group_by=group_by)).manifest.rows:
        ids_by_group.setdefault(row.group, []).append(row.id)
    return sorted(ids_by_group.values())


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("{c}/vid_{s:06}_frame{f:07}", "file names"),
        ("{c}/clip-{w}-{f}", "file names"),
        ("{c}/{s}_{f}", "file names"),
        ("{c}/GX01{s}_MP4-{f}_jpg.rf.{n:032x}", "file names"),
        ("{c}/photo{s}_jpg.rf.{n:032x}", "file names"),
        ("{c}/IMG_{t:%Y%m%d_%H%M%S}", "capture times"),
        ("{c}/WhatsApp Image {t:%Y-%m-%d at %H.%M.%S}", "capture times"),
        ("{c}/session {s}/{x}", "subdirectories"),
        ("{c}/{w}/{x}", "subdirectories"),
    ],
)
def test_names_give_groups(path, reason, tmp_path, capsys):
    assert write_videos(tmp_path / "d", path) == list_groups(tmp_path / "d")
    assert f"48 images by {reason}" in capsys.readouterr().err


def test_capture_times_and_similarity_give_groups(tmp_path):
    assert write_videos(tmp_path / "timed", "{c}/IMG_{x}", with_exif=True) == list_groups(tmp_path / "timed")
    assert write_videos(tmp_path / "reversed", "{c}/frame{f}_video{s}", make_panning_frame) == list_groups(
        tmp_path / "reversed"
    )
    assert write_videos(tmp_path / "similar", "{c}/{x}", make_panning_frame) == list_groups(tmp_path / "similar")


@pytest.mark.parametrize("path", ["{c}/{c}{n}", "{c}/IMG_{n:04}", "{c}/2024_{n}", "{c}/frame{n}", "{c}/image ({n})"])
def test_ordinary_numbered_images_are_not_grouped(path, tmp_path):
    write_videos(tmp_path / "d", path)
    assert len(list_groups(tmp_path / "d")) == VIDEO_COUNT * FRAME_COUNT


def test_group_by_overrides(tmp_path):
    videos = write_videos(tmp_path / "d", "{c}/{x}-{w}")
    assert list_groups(tmp_path / "d", r"-([a-z]+)") == videos
    videos = write_videos(tmp_path / "e", "{c}/{w}_{f}", make_panning_frame)
    assert (list_groups(tmp_path / "e", "name"), len(list_groups(tmp_path / "e", "none"))) == (videos, 48)
    for invalid, message in (
        ("nmae", "Did you mean 'name'"),
        ("(x", "not a valid pattern"),
        ("(zzz)", "matches no path"),
    ):
        with pytest.raises(WastebenchError, match=message):
            list_groups(tmp_path / "e", invalid)


@pytest.mark.parametrize(("column", "group_by"), [("video", None), ("Place", "place")])
def test_a_column_gives_groups(column, group_by, tmp_path):
    videos = write_videos(tmp_path, "p/{x}")
    rows = [f"{name},{'ab'[index % 2]},{index}" for index, names in enumerate(videos) for name in names]
    assert (
        list_groups(write_file(tmp_path / "l.csv", "\n".join([f"path,label,{column}", *rows]).encode()), group_by)
        == videos
    )


def test_a_class_of_one_video_is_trained_on_and_reported_as_untested(tmp_path, capsys):
    write_videos(tmp_path / "d", "{c}/vid{s}_frame{f}")
    for frame in range(5):
        write_file(tmp_path / f"d/rare/vid99_frame{frame}.png", make_noise_image(100 + frame))
    assert {row.split for row in resolve_dataset(tmp_path / "d").manifest.rows if row.label == "rare"} == {"train"}
    assert "test has no image of rare" in capsys.readouterr().err


def test_folds_test_every_frame_of_a_static_video(tmp_path):
    write_videos(tmp_path / "d", "{c}/vid{s}_frame{f}", lambda video, frame: make_noise_image(video, (96 + frame, 72)))
    assert len(resolve_dataset(tmp_path / "d", DatasetOptions(folds=3)).get_split("test")) == VIDEO_COUNT * FRAME_COUNT


def test_real_frames_of_one_video_share_a_split(shared_data, tmp_path):
    for index, file in enumerate(sorted((shared_data / "trashcan-sample/original_data/images").iterdir())):
        write_file(tmp_path / "d" / "ab"[index % 2] / file.name, file.read_bytes())
    video_splits = {(get_video_name(row.id), row.split) for row in resolve_dataset(tmp_path / "d").manifest.rows}
    assert len(video_splits) == len(dict(video_splits))


@pytest.mark.parametrize("directory", ["sekar-sample", "compostnet/ds_clean_7"])
def test_real_independent_images_form_small_groups(directory, shared_data):
    rows = resolve_as_test_set(shared_data / directory).manifest.rows
    sizes = Counter(row.group for row in rows)
    assert max(sizes.values()) <= 0.1 * len(rows)
    assert len(sizes) >= 0.5 * len({row.sha256 for row in rows})


def test_the_actual_fractions_are_printed(tmp_path, capsys):
    write_videos(tmp_path / "d", "{c}/vid{s}_frame{f}")
    sizes = resolve_dataset(tmp_path / "d").manifest.sizes
    assert f"test ({sizes['test'] / 48:.0%} of the images; target 20%)" in capsys.readouterr().err


def test_a_val_set_that_duplicates_the_test_set_is_replaced(tmp_path):
    write_class_directories(tmp_path / "d", {"train/a": 6, "train/b": 6, "test/a": 2, "test/b": 2})
    shutil.copytree(tmp_path / "d/test", tmp_path / "d/val")
    assert {row.id.partition("/")[0] for row in resolve_dataset(tmp_path / "d").get_split("val")} == {"train"}


@pytest.mark.parametrize("copy_names", [("{c}{n}_rot90", "{c}{n}_rot270"), ("left{n}", "right{n}")])
def test_each_original_shares_a_group_with_its_copies(copy_names, tmp_path):
    expected = []
    for number in range(16):
        label = "ab"[number % 2]
        expected.append([f"{label}/{name.format(c=label, n=number)}.png" for name in ("{c}{n}", *copy_names)])
        for path, angle in zip(expected[-1], (0, 90, 270), strict=True):
            write_file(tmp_path / "d" / path, make_noise_image(number).rotate(angle, expand=True))
    assert wastebench.audit(tmp_path / "d").duplicate_groups == sorted(map(sorted, expected))
    groups = list_groups(tmp_path / "d")
    assert len(groups) >= 8
    assert all(sum(not set(paths).isdisjoint(group) for group in groups) == 1 for paths in expected)
