"""The COCO, Pascal VOC, YOLO and FiftyOne readers, and annotation files that no reader uses."""

import json
import tempfile
import zipfile
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.helpers import write_file
from tests.helpers.dataset_layouts import CLASSES, assert_labels_and_split, write_layout
from wastebench import WastebenchError
from wastebench.ingest.coco import list_coco
from wastebench.ingest.input_source import InputSource
from wastebench.ingest.resolver import resolve_dataset

YOLO_LINE = "0 .5 .5 .5 .5"


def list_files(root, files, argument="", skip_unreadable=False):
    """Write `files`, a mapping of names to text or JSON values, and list them. No image is read, so they are empty."""
    for name, content in files.items():
        write_file(Path(root, name), (content if isinstance(content, str) else json.dumps(content)).encode())
    with InputSource(str(Path(root, argument)), skip_unreadable=skip_unreadable) as source:
        return source.listing


def get_values(listing, field):
    return {image.path: getattr(image, field) for image in listing.images if image.label}


def make_coco(*annotations, file_name="0.png"):
    return {
        "images": [{"id": 0, "file_name": file_name, "width": 96, "height": 72}],
        "categories": [{"id": 0, "name": "glass"}],
        "annotations": [{"image_id": 0, "category_id": 0, **annotation} for annotation in annotations],
    }


def parse_coco_boxes(*annotations):
    return [image.box[:4] for image in list_coco({"a": make_coco(*annotations)}, {"0.png": Path()}, None).images]


def format_voc(label="glass", corners=(10, 20, 40, 40), file_name="stale.png", extra=""):
    box = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return (
        f"<annotation><filename>{file_name}</filename><size><width>96</width><height>72</height></size>"
        f"<object>{extra}<name>{label}</name><bndbox>{box}</bndbox></object></annotation>"
    )


@pytest.mark.parametrize(
    "annotation",
    [
        {"segmentation": [[10, 20, 15, 25, 12, 30], [40, 40, 30, 30, 35, 22]]},
        {"bbox": [], "segmentation": [10, 20, 40, 20, 40, 40]},
        {"bbox": [15, 15, 20, 30], "segmentation": [], "attributes": {"rotation": 270}},
        {"bbox": [10, 20, 30, 20], "segmentation": [[10, 20, 40, 40, 10, 40]], "attributes": {"rotation": 45}},
        {"bbox": [10, 20, 30, 20], "iscrowd": 1},
    ],
)
def test_coco_geometries_give_the_same_box(annotation):
    assert parse_coco_boxes(annotation) == [pytest.approx((10, 20, 40, 40))]


def test_coco_crowds_are_excluded_but_cvat_masks_are_not():
    flags = [{"iscrowd": "0"}, {"iscrowd": 1}, {"iscrowd": 1, "attributes": {"occluded": False}}]
    boxes = parse_coco_boxes(*({"bbox": [index, 0, 9, 9], **flag} for index, flag in enumerate(flags)))
    assert [box[0] for box in boxes] == [0, 2]


@given(arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9))).filter(np.any))
def test_a_run_length_mask_gives_its_bounding_box(mask):
    counts = [0] * int(mask[0, 0]) + [len(list(run)) for _, run in groupby(mask.T.flat)]
    rows, columns = mask.nonzero()
    expected = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert parse_coco_boxes({"segmentation": {"size": mask.shape, "counts": counts}}) == [expected]


def test_a_compressed_mask_gives_its_bounding_box():
    # Encoded by pycocotools.
    assert parse_coco_boxes({"segmentation": {"size": [72, 96], "counts": "Tg0X1P10:mNi00bg5"}}) == [(10, 20, 14, 60)]


def test_a_coco_file_is_read_without_the_annotations_beside_it(tmp_path):
    files = {
        "train2017/0.png": "",
        "val2017/0.png": "",
        "annotations/instances_train2017.json": make_coco({"bbox": [1, 2, 3, 4]}),
        "annotations/unofficial.json": make_coco({"bbox": [float("inf")] * 4}),
    }
    with pytest.raises(WastebenchError, match=r"unofficial\.json is not valid COCO.*Pass the right COCO file"):
        list_files(tmp_path, files)
    listing = list_files(tmp_path, files, "annotations/instances_train2017.json")
    assert [image.id for image in listing.images] == ["train2017/0.png#1"]


def test_a_voc_tree_is_split_by_its_main_image_sets(tmp_path):
    root = write_layout(tmp_path / "d", "JPEGImages/{n}")
    write_layout(root, "SegmentationClass/{n}")
    lists = {"Main/trainval": range(8), "Main/test": range(8, 12), "Main/glass_test": range(12), "Layout/test": [0]}
    files = {f"ImageSets/{name}.txt": "\n".join(map(str, stems)) for name, stems in lists.items()}
    part = "<part><name>cap</name><bndbox><xmin>1</xmin></bndbox></part>"
    list_files(root, files | {f"Annotations/{n}.xml": format_voc(CLASSES[n % 2], extra=part) for n in range(12)})
    dataset = resolve_dataset(root)
    assert_labels_and_split(dataset)
    assert {row.box for row in dataset.manifest.rows} == {"7 18 43 42"}


def test_voc_files_are_matched_by_stem_and_directory_then_by_stated_name(tmp_path):
    files = {
        **dict.fromkeys(["a/0.png", "b/images/0.png", "b/images/1.png"], ""),
        "a/0.xml": format_voc("glass", file_name="1.png"),
        "b/xml/0.XML": format_voc("metal"),
        "b/xml/other.xml": format_voc("paper", file_name="C:\\images\\1.png"),
        "b/xml/deleted.xml": format_voc(),
    }
    listing = list_files(tmp_path, files)
    assert get_values(listing, "label") == {"a/0.png": "glass", "b/images/0.png": "metal", "b/images/1.png": "paper"}
    assert listing.notes == ["warning: ignored 1 XML file with no image: b/xml/deleted.xml"]


@given(st.lists(st.sampled_from(["1", "2.5", " 30 ", "4,5", "-1", "", "nan", "x", "<"]), min_size=4, max_size=4))
def test_any_voc_corners_are_rejected_or_give_an_ordered_box(corners):
    with tempfile.TemporaryDirectory() as root, suppress(WastebenchError):
        (image,) = list_files(root, {"0.png": "", "0.xml": format_voc(corners=corners)}).images
        numbers = [float(corner.replace(",", ".")) for corner in corners]
        assert [image.box.left, image.box.right] == sorted(numbers[::2])
        assert [image.box.top, image.box.bottom] == sorted(numbers[1::2])


def make_yolo_files(*directories):
    files = {f"{name}/images/{index}.png": "" for index, name in enumerate(directories)}
    return files | {f"{name}/labels/{index}.txt": YOLO_LINE for index, name in enumerate(directories)}


@given(
    st.permutations(["train", "valid", "test", "Day 1", "x/y"]),
    st.sampled_from(["{}/images", "../{}/images", "./{}/", "[{}]", "/content/d/{}/images", "C:\\d\\{}", "{}.txt"]),
    st.sampled_from(["", "path: ../datasets/d", "path: ."]),
    st.sampled_from(["", "wrapper/data.yaml"]),
)
def test_the_yaml_file_decides_the_splits(directories, template, root_line, argument):
    splits = dict(zip(directories, ("train", "val", "test"), strict=False))
    lines = [f"{split}: {template.format(name)}" for name, split in splits.items()]
    files = make_yolo_files(*directories) | {"data.yaml": "\n".join([root_line, *lines, "names: [glass]"])}
    files |= {f"{name}.txt": f"./{name}/images/{index}.png\n" for index, name in enumerate(directories)}
    with tempfile.TemporaryDirectory() as root:
        listing = list_files(root, {f"wrapper/{name}": text for name, text in files.items()}, argument)
    assert {path.removeprefix("wrapper/"): split for path, split in get_values(listing, "split").items()} == {
        f"{name}/images/{index}.png": split for index, (name, split) in enumerate(splits.items())
    }
    assert "left out 2 labelled images" in listing.notes[0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("train: [a, b]\nval: [a, b]\ntest:", ["", ""]),
        ("train: a\nval: b\ntest: b", ["train", "test"]),
        ("train: .\nvalidation: b\ntest: ../test/images", ["train", "val"]),
        ("train: a\nval: .", ["train", "val"]),
    ],
)
def test_an_image_in_several_yaml_splits_is_kept_in_one(config, expected, tmp_path):
    listing = list_files(tmp_path, make_yolo_files("a", "b") | {"data.yaml": f"{config}\nnames: [glass]"})
    assert list(get_values(listing, "split").values()) == expected


def test_each_directory_is_decoded_with_its_own_class_list(tmp_path):
    files = make_yolo_files("a", "b") | {"a/classes.txt": "glass\nmetal", "b/labels/classes.txt": "\nmetal\nglass"}
    assert list(get_values(list_files(tmp_path, files), "label").values()) == ["glass", "metal"]


def test_fiftyone_labels(tmp_path):
    labels = {"0": 1, "1": None, "2": {"label": "glass"}, "3": [{"label": 0, "bounding_box": [0.25, 0, 0.5, 1]}]}
    files = {f"data/{stem}.png": "" for stem in labels} | {"labels.json": {"classes": CLASSES, "labels": labels}}
    listing = list_files(tmp_path, files)
    assert get_values(listing, "label") == {"data/0.png": "metal", "data/2.png": "glass", "data/3.png": "glass"}
    assert listing.images[3].box[:5] == (0.25, 0, 0.75, 1, (1, 1))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.xml": '<!DOCTYPE a [<!ENTITY b "c">]>' + format_voc("&b;")}, "0.xml declares XML entities"),
        ({"0.xml": format_voc()[:-5]}, "0.xml is not valid XML"),
        ({"0.xml": format_voc("")}, "0.xml, object 1: it needs a name"),
        ({"0.xml": format_voc(), "a.json": make_coco(*[{"bbox": [1, 2, 3, 4]}] * 2)}, "as COCO .* or as Pascal VOC"),
        ({"a.json": make_coco({"bbox": [1, 2, 3, 4, 5]})}, "neither a bbox of 4 numbers"),
        ({"0.txt": YOLO_LINE, "classes.txt": "a\nb", "c/d.yaml": "names: [b, a]"}, "c/d.yaml and classes.txt name"),
        ({"0.txt": YOLO_LINE, "d.yaml": "nc: 3\nnames: [a, b]"}, "nc: 3, but 2 names"),
        ({"0.txt": YOLO_LINE, "d.yaml": "train: a\nnames: [a]"}, "No image matches a in d.yaml"),
        ({"0.txt": YOLO_LINE, "d.yaml": "a: &a [b, b]\ntrain: [*a, *a]\nnames: [a]"}, "train must be a string or"),
        ({"labels.json": '{"labels": {"0": 1,}}'}, "labels.json can't be read as JSON"),
        ({"data/1.png": "", "labels.json": {"classes": ["a"], "labels": {"1": -1}}}, "-1 is not among the classes"),
        ({"0.txt": "0.5 .5 .5 .5 .5", "classes.txt": "a"}, "line 1: .* is not a class index"),
    ],
)
def test_invalid_annotations_are_rejected(files, message, tmp_path):
    with pytest.raises(WastebenchError, match=message):
        list_files(tmp_path, {"0.png": "", **files})


@pytest.mark.parametrize(
    ("name", "limit"), [("0.xml", "10.0 MB"), ("0.txt", "10.0 MB"), ("classes.txt", "1.00 MB"), ("d.yaml", "1.00 MB")]
)
def test_an_oversized_annotation_file_is_rejected(name, limit, tmp_path):
    with pytest.raises(WastebenchError, match=f"{name} has more than the limit of {limit}"):
        list_files(tmp_path, {"0.png": "", "0.txt": YOLO_LINE, "classes.txt": "a", name: " " * 10_000_001})


IMAGE_NAMES = [f"part_{'ab'[index % 2]}/{index}.png" for index in range(12)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("part_a/0.json", {"shapes": [{"label": "glass"}]}),
        ("ann/0.png.json", {"material": "glass"}),
        ("ann/0_mask.json", {"material": "glass"}),
        ("part_a/0.txt", YOLO_LINE),
        (
            "export.json",
            [{"image": f"/data/upload/{name}", "choice": "glass", "prediction": {}} for name in IMAGE_NAMES],
        ),
        ("by_id.json", {str(index): "glass" for index in range(12)}),
        ("cvat.xml", f"<annotations>{''.join(f'<image name={name!r}/>' for name in IMAGE_NAMES)}</annotations>"),
        ("no_header.csv", "\n".join(f"{name};glass" for name in IMAGE_NAMES)),
        ("old.xls", "binary"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_that_could_hold_labels_stops_the_command(name, content, tmp_path):
    files = dict.fromkeys(IMAGE_NAMES, "") | {name: content}
    with pytest.raises(WastebenchError, match=f"were not read: {name}.*--skip-unreadable"):
        list_files(tmp_path, files)
    assert f"warning: ignored files that could hold labels: {name}" in list_files(tmp_path, {}, "", True).notes


def test_a_spreadsheet_is_inspected_for_image_names(tmp_path):
    with zipfile.ZipFile(tmp_path / "l.ods", "w") as archive:
        archive.writestr("content.xml", "".join(f"<p>{name}</p>" for name in IMAGE_NAMES))
    with pytest.raises(WastebenchError, match=r"were not read: l\.ods"):
        list_files(tmp_path, dict.fromkeys(IMAGE_NAMES, ""))


def test_unrelated_files_do_not_stop_the_command(tmp_path):
    files = {
        **dict.fromkeys([*IMAGE_NAMES, "~$old.xls"], ""),
        **{f"{name}.json": {"title": name, "photoTakenTime": {"timestamp": "1"}} for name in IMAGE_NAMES},
        "part_a/0.txt": "A glass bottle",
        "package.json": {"name": "site", "icon": "0.png"},
        "history.csv": "epoch,loss\n" + "\n".join(f"{index},0.5" for index in range(12)),
        "out.csv": "path,prediction\n" + "\n".join(f"{name},glass" for name in IMAGE_NAMES),
    }
    assert list_files(tmp_path, files).labels == {"part_a", "part_b"}


def test_a_validation_link_to_the_test_directory_is_read_once(tmp_path):
    root = write_layout(tmp_path / "d", "{s}/{c}/{n}")
    (root / "valid").symlink_to("test")
    dataset = resolve_dataset(root)
    assert_labels_and_split(dataset)
    assert {row.id.split("/")[0] for row in dataset.get_split("val")} == {"train"}
