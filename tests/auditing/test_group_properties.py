"""Properties of group inference and of the dependence check, on synthetic thumbnails that are never encoded."""

import random
from collections import Counter

import numpy as np
import pytest

from wastebench.auditing.dependence import find_dependence_links, find_dependent_images, is_leaking
from wastebench.auditing.duplicates import ImageMetadata, ScanResult, list_subsets
from wastebench.auditing.file_names import find_derived_images, parse_file_name
from wastebench.auditing.group_evidence import Evidence
from wastebench.auditing.group_inference import GroupInference
from wastebench.auditing.similarity import compute_colour_descriptor
from wastebench.datasets.image_record import ImageRecord
from wastebench.datasets.manifest import Row
from wastebench.datasets.splits import assign_folds
from wastebench.ingest.holdout_split import assign_splits
from wastebench.utils.files import hash_bytes

SEEDS = range(5)


def make_frames(seed, video_sizes, class_count=2):
    """Return (label, video, thumbnail) for each frame. A video is 16 random colours, with noise in each frame."""
    rng, frames = np.random.default_rng(seed), []
    for video, size in enumerate(video_sizes):
        scene = rng.integers(20, 236, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
        thumbnails = (scene + rng.integers(-8, 9, (size, 32, 32, 3))).astype(np.uint8)
        frames += [(f"c{video % class_count}", video, thumbnail) for thumbnail in thumbnails]
    return frames


def create_evidence(frames_by_id):
    images = [ImageRecord(name, bytes, label) for name, (label, _, _) in frames_by_id.items()]
    hashes = {name: hash_bytes(frame[2].tobytes()) for name, frame in frames_by_id.items()}
    metadata = {
        name: ImageMetadata((32, 32), 1, "", "", False, compute_colour_descriptor(frame[2]), b"")
        for name, frame in frames_by_id.items()
    }
    return Evidence(images, ScanResult(hashes, metadata, {}, []))


def number_frames(frames):
    return {f"{frame[0]}/img_{number}.jpg": frame for number, frame in enumerate(frames)}


def infer_groups(frames_by_id):
    return list_subsets(GroupInference(create_evidence(frames_by_id), [], "auto").groups)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_each_unnamed_video_is_one_group_in_any_listing_order(seed, is_shuffled):
    rng = random.Random(seed)
    frames = make_frames(seed, [rng.randint(5, 15) for _ in range(24)])
    frames_by_id = number_frames(rng.sample(frames, len(frames)) if is_shuffled else frames)
    groups = infer_groups(frames_by_id)
    group_counts = Counter(video for group in groups for video in {frames_by_id[name][1] for name in group})
    assert set(group_counts.values()) == {1}
    assert len(groups) >= 12
    assert groups == infer_groups(dict(rng.sample(list(frames_by_id.items()), len(frames))))


@pytest.mark.parametrize("size", [3, 4, 5, 8, 12, 20, 80])
def test_a_class_of_one_unnamed_video_fills_every_split_and_can_be_cross_validated(size):
    frames_by_id = number_frames(make_frames(size, [size] * 3, class_count=3))
    groups = {group[0]: Counter(frames_by_id[name][0] for name in group) for group in infer_groups(frames_by_id)}
    splits = assign_splits(groups, {"test": 0.2, "val": 0.15})
    assert len({(label, splits[name]) for name in groups for label in groups[name]}) == 9
    labels = [(name, label) for name in groups for label in groups[name].elements()]
    rows = [Row(str(index), str(index), label, "", name) for index, (name, label) in enumerate(labels)]
    assert assign_folds(rows, 5).fold_count == 5


@pytest.mark.parametrize("seed", SEEDS)
def test_independent_images_in_batch_directories_are_not_grouped(seed):
    frames = make_frames(seed, [1] * 300)
    groups = infer_groups({f"batch_{index // 30}/{index % 30:06}.jpg": frame for index, frame in enumerate(frames)})
    assert max(map(len, groups)) <= 3


def test_a_name_contains_a_stem_only_at_token_boundaries():
    stems = ["img1", "img10", "img1_rot90", "flip_img10", "img10_aug_1", "1", "17", "17_aug_1", "cup_17"]
    names = [parse_file_name(ImageRecord(f"a/{stem}.jpg", bytes, "a")) for stem in stems]
    assert [[stems[index] for index in group] for group in find_derived_images(names, ["a"] * len(names))] == [
        ["img1", "img1_rot90"],
        ["img10", "flip_img10", "img10_aug_1"],
        ["17", "17_aug_1"],
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_split_by_frame_leaks_and_a_split_by_video_does_not(seed):
    frames_by_id = number_frames(make_frames(seed, [10] * 30))
    links = find_dependence_links(create_evidence(frames_by_id))
    test_ids = random.Random(seed).sample(list(frames_by_id), 60)
    by_frame = find_dependent_images(links, dict.fromkeys(frames_by_id, "train") | dict.fromkeys(test_ids, "test"))
    assert is_leaking(by_frame, 60)
    assert 48 <= len(by_frame) == len(by_frame.keys() & test_ids)
    by_video = {name: "train" if video % 5 else "test" for name, (_, video, _) in frames_by_id.items()}
    assert not is_leaking(find_dependent_images(links, by_video), 60)


def test_val_does_not_depend_on_test_and_folds_depend_on_each_other():
    links = {"file names": [["a", "b"], ["c", "d"], ["e", "f"]]}
    splits = {"a": "val", "b": "test", "c": "fold0", "d": "fold1", "e": "test", "f": "test"}
    dependent = find_dependent_images(links, splits)
    assert {name: link.source_id for name, link in dependent.items()} == {"b": "a", "c": "d", "d": "c"}
