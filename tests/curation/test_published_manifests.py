"""The published manifests satisfy the rules in their dataset cards, and match the upstream data."""

import csv
import json
from collections import Counter
from datetime import timedelta
from itertools import pairwise

import pytest

from tests.helpers import REPOSITORY_ROOT, write_file
from wastebench.curation import compostnet, marine, realwaste, taco, warp
from wastebench.curation.duplicate_removal import read_pairs
from wastebench.curation.split_comparison import shuffle_splits
from wastebench.datasets.image_record import BoundingBox
from wastebench.datasets.manifest import Manifest
from wastebench.utils.files import hash_bytes

# A released manifest never changes: a correction is a new version.
DIGESTS = {
    "backgrounds": "e8a3015b36ca218b52abe90b5894f9d19bb66696d0b393a04eb8e0c4a85d5338",
    "compostnet": "9593c41a5f74cb6409e2e3dd048e8495e1f9dc324e15ccb4186968645ad4366e",
    "marine": "d5a7275b1d94bf972e4e2a8a4041e349ef04e944a3579de84752bf05ce7ea222",
    "marine-objects": "97a2ff46bc8ceba3fc6bcc70d9c8d49227123102cfe62a47b4a19dacd03744c3",
    "realwaste": "c5871ad518b814f98cd9c51c5ea42748a7a6416b895195a60351faad522049e7",
    "sekar": "2f452c3c474f2f2c6aa4a04c08caacc020be277e44b327d9688e5d164b640d97",
    "trashnet": "be546f9242ba4b9d8c82553b7d0250f8007e8ded96f04988b0553cce20bc7e1a",
    "warp": "dc4d3948fef808512a51986ae9f2a49854050e143c032576f19d78b01943ef14",
    "wild": "20b90a635ce32569b94496147bcc53bc9b5fb2749337604ad85d9e241f39be77",
}


def read_published_manifest(name):
    return Manifest.read(REPOSITORY_ROOT / "datasets" / name / "manifest.csv")


@pytest.mark.parametrize(
    "file", sorted((REPOSITORY_ROOT / "datasets").glob("*/manifest.csv")), ids=lambda file: file.parent.name
)
def test_no_hash_or_group_crosses_a_split(file):
    rows = list(csv.DictReader(file.read_text().splitlines()))
    assert len({(row["sha256"], row.get("box")) for row in rows}) == len(rows)
    assert len({(row["sha256"], row["group"]) for row in rows}) == len({row["sha256"] for row in rows})
    assert len({(row["group"], row["split"]) for row in rows}) == len({row["group"] for row in rows})
    assert hash_bytes(file.read_bytes()) == Manifest.read(file).digest == DIGESTS[file.parent.name]


def test_sekar_is_stratified():
    rows = read_published_manifest("sekar").rows
    totals = Counter(row.label for row in rows)
    for (label, split), count in Counter((row.label, row.split) for row in rows).items():
        assert count / totals[label] == pytest.approx({"train": 0.6, "val": 0.15, "test": 0.25}[split], abs=0.001)


def test_marine_satisfies_its_limits_on_videos_and_days():
    manifest = read_published_manifest("marine")
    videos = {(marine.get_video_name(row.id), row.group) for row in manifest.rows}
    assert len(videos) == len(dict(videos))
    assert dict(videos)["vid_000003"] == dict(videos)["vid_000080"]
    for split, min_videos, fraction in (("train", 1, 0.65), ("val", 1, 0.15), ("test", 2, 0.2)):
        rows = manifest.splits[split]
        assert len(rows) / len(manifest.rows) == pytest.approx(fraction, abs=0.01)
        assert all(
            len({marine.get_video_name(row.id) for row in rows if row.label == label}) >= min_videos
            for label in marine.CLASSES
        )
    test = manifest.splits["test"]
    assert max(Counter(row.group for row in test).values()) <= len(test) / 10


def test_wild_trains_on_compostnet_and_holds_out_a_fifth_of_each_test_domain():
    wild, compostnet_manifest = read_published_manifest("wild"), read_published_manifest("compostnet")
    assert (wild.splits["train"], wild.class_names) == (
        compostnet_manifest.splits["train"],
        compostnet_manifest.class_names,
    )
    assert wild.test_sets == ["landfill", "street"]
    for name, prefix in (("landfill", "RealWaste/"), ("street", taco.EXPORT_DIRECTORY)):
        rows = [row for row in wild.rows if row.id.startswith(prefix)]
        assert {row.split for row in rows} == {name, "val"}
        groups = {row.group: row.split for row in rows}
        assert Counter(groups.values())["val"] / len(groups) == pytest.approx(0.2, abs=0.01)
        assert min(Counter(row.label for row in wild.splits[name]).values()) >= 80
    groups_by_path = {row.path: row.group for row in wild.rows}
    views = list(csv.DictReader((REPOSITORY_ROOT / "datasets/wild/views.csv").read_text().splitlines()))
    assert views
    assert all(groups_by_path[pair["first"]] == groups_by_path[pair["second"]] for pair in views)


def test_taco_images_are_linked_by_their_boxes_and_ambiguous_links_are_flagged(tmp_path, monkeypatch):
    def write_coco(file, image_size, images):
        records = [
            {"id": index, "file_name": name, "width": image_size, "height": image_size, "extra": {"name": name[-5:]}}
            for index, (name, _) in enumerate(images)
        ]
        boxes = [
            {"image_id": index, "category_id": 0, "bbox": [left * image_size, 0, image_size / 4, image_size / 4]}
            for index, (_, left) in enumerate(images)
        ]
        coco = {"images": records, "annotations": boxes, "categories": [{"id": 0, "name": "Can"}]}
        write_file(tmp_path / file, json.dumps(coco).encode())

    monkeypatch.setattr(taco, "IMAGE_COUNT", 4)
    write_coco("annotations.json", 3200, [("1/a.jpg", 0), ("2/a.jpg", 0.5), ("1/b.jpg", 0), ("2/b.jpg", 0.01)])
    exported = {"train": [("x-a.jpg", 0.52), ("x-b.jpg", 0)], "valid": [("y-a.jpg", 0.02)], "test": [("y-b.jpg", 0)]}
    for split, images in exported.items():
        write_coco(f"{taco.EXPORT_DIRECTORY}/{split}/_annotations.coco.json", taco.IMAGE_SIZE, images)
    links = taco.link_images(tmp_path)
    assert {link.image.name: link.path[-7:] for link in links if link.is_confident} == {
        "1/a.jpg": "y-a.jpg",
        "2/a.jpg": "x-a.jpg",
    }
    assert links[2].image.objects == [("Can", BoundingBox(320, 0, 480, 160))]


def test_marine_objects_are_bounded_crops_of_marines_frames_folded_by_day():
    objects, frames = (
        read_published_manifest("marine-objects"),
        {row.id: row for row in read_published_manifest("marine").rows},
    )
    assert all((row.sha256, row.group) == (frames[row.path].sha256, frames[row.path].group) for row in objects.rows)
    assert max(Counter((marine.get_video_name(row.id), row.label) for row in objects.rows).values()) == 8
    assert max(Counter((row.group, row.label) for row in objects.rows).values()) == 12
    counts = Counter((row.split, row.label) for row in objects.rows)
    assert (objects.fold_count, len(counts)) == (5, 25)
    assert min(counts.values()) > 50


def test_marine_objects_match_the_real_annotations(shared_data):
    directory = shared_data / "trashcan-sample/original_data/annotations"
    files = {
        row: directory / f"{row.path.rpartition('/')[2]}.json" for row in read_published_manifest("marine-objects").rows
    }
    sampled = {row: json.loads(file.read_bytes()) for row, file in files.items() if file.exists()}
    assert len(sampled) > 20
    for row, annotation in sampled.items():
        annotated_object = annotation["objects"][int(row.id.rpartition("#")[2]) - 1]
        size = annotation["size"]["width"], annotation["size"]["height"]
        assert (row.label, row.box) == (
            marine.get_object_label(annotated_object),
            marine.get_object_box(annotated_object).crop(size),
        )


def test_marine_and_sekar_match_the_real_samples(shared_data):
    for name, root, pattern in (
        ("marine", "trashcan-sample", "original_data/images/*"),
        ("sekar", "sekar-sample", "*/*/*/*"),
    ):
        rows = {row.id: row for row in read_published_manifest(name).rows}
        removed = (REPOSITORY_ROOT / "datasets" / name / "removed.csv").read_text()
        files = {file.relative_to(shared_data / root).as_posix(): file for file in (shared_data / root).glob(pattern)}
        assert len(files) > 100
        for path, file in files.items():
            assert rows[path].sha256 == hash_bytes(file.read_bytes()) if path in rows else f"\n{path}," in removed
            if name == "marine" and path in rows:
                assert rows[path].label == marine.read_frame_label(
                    file.parents[1] / "annotations" / f"{file.name}.json"
                )


@pytest.mark.slow
def test_compostnet_rebuilds_byte_for_byte_and_keeps_the_authors_test_set(shared_data):
    manifest, _ = compostnet.build_compostnet(shared_data / "compostnet", REPOSITORY_ROOT / "datasets/compostnet")
    assert manifest.digest == DIGESTS["compostnet"]
    authors = (shared_data / "compostnet/splits/test.txt").read_text().split()
    assert {row.id for row in manifest.splits["test"]} == {f"ds_clean_7/{name}" for name in authors}


def test_realwaste_separates_no_pair_and_no_group_of_wild():
    manifest = read_published_manifest("realwaste")
    splits = {row.id: row.split for row in manifest.rows}
    for file_name in ("views.csv", realwaste.REVIEWED_PAIRS_FILE):
        pairs = read_pairs(REPOSITORY_ROOT / "datasets/realwaste", file_name)
        assert pairs
        assert all(len({splits[name] for name in pair if name in splits}) <= 1 for pair in pairs)
    groups = {row.sha256: row.group for row in manifest.rows}
    wild_groups = {
        (row.group, groups[row.sha256]) for row in read_published_manifest("wild").rows if row.sha256 in groups
    }
    assert len(wild_groups) == len(dict(wild_groups)) > 800
    assert len(manifest.splits["test"]) == realwaste.IMAGE_COUNT / 4
    assert len({(row.split, row.label) for row in manifest.rows}) == 3 * 9


def test_warp_has_every_class_in_every_split_and_no_training_crop_near_another_split():
    manifest = read_published_manifest("warp")
    assert manifest.test_sets == ["test", "spring"]
    assert len({(row.split, row.label) for row in manifest.rows}) == 4 * 28
    frames = sorted((warp.parse_frame_time(row.id), row.split, row.group) for row in manifest.rows)
    for (time, split, group), (next_time, next_split, next_group) in pairwise(frames):
        assert group == next_group or next_time - time > timedelta(seconds=10)
        if split != next_split:
            assert time.date() != next_time.date()
            assert "train" not in (split, next_split) or next_time - time >= timedelta(hours=13)


def test_the_random_split_keeps_the_class_counts_of_each_split():
    published = read_published_manifest("realwaste")
    shuffled = shuffle_splits(published)
    assert Counter((row.split, row.label) for row in shuffled.rows) == Counter(
        (row.split, row.label) for row in published.rows
    )
    groups = {row.id: row.group for row in published.rows}
    assert {groups[row.id] for row in shuffled.splits["test"]} & {groups[row.id] for row in shuffled.splits["train"]}
