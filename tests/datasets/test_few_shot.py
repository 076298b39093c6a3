from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import REPOSITORY_ROOT
from wastebench.datasets.few_shot import draw_shots, draw_validation_set, list_shortfalls
from wastebench.datasets.manifest import Manifest, Row


def build_manifest(cells):
    """`cells` holds each image's split, label and group number."""
    return Manifest.from_rows(
        Row(f"{index:04}", f"h{index}", label, split, f"{split}-{group}")
        for index, (split, label, group) in enumerate(cells)
    )


def generate_manifests(*splits):
    cells = st.tuples(st.sampled_from(splits), st.sampled_from("abc"), st.integers(0, 5))
    return st.lists(cells, min_size=20, max_size=80).map(
        lambda drawn: build_manifest([*drawn, *((split, "a", 0) for split in splits)])
    )


MANIFESTS = generate_manifests("train", "val", "test", "littered")
SHOTS, SEEDS = st.integers(1, 8), st.integers(0, 999)


def select_rows(manifest, split, label):
    return [row for row in manifest.splits.get(split, ()) if row.label == label]


@given(MANIFESTS, SHOTS, SEEDS)
def test_a_draw_has_the_requested_counts_from_as_many_groups_as_possible(manifest, shots, seed):
    draw = draw_shots(manifest, shots, seed)
    assert draw.class_names == manifest.class_names
    assert all(draw.splits[name] == manifest.splits[name] for name in ("test", "littered"))
    for label in manifest.class_names:
        limit = shots
        for split in ("train", "val"):
            available, drawn = select_rows(manifest, split, label), select_rows(draw, split, label)
            limit = min(limit, len(available))
            assert len(drawn) == limit
            assert len({row.group for row in drawn}) == min(limit, len({row.group for row in available}))


@given(MANIFESTS, SHOTS, SHOTS, SEEDS)
def test_a_smaller_draw_is_part_of_a_larger_one(manifest, shots, extra_shots, seed):
    larger = draw_shots(manifest, shots + extra_shots, seed)
    assert set(draw_shots(manifest, shots, seed).rows) <= set(larger.rows) <= set(manifest.rows)


@given(MANIFESTS, SHOTS, SEEDS)
def test_a_draw_is_independent_of_row_order_and_of_other_classes(manifest, shots, seed):
    reduced = Manifest(tuple(row for row in reversed(manifest.rows) if row.label != "b"))
    expected = {row for row in draw_shots(manifest, shots, seed).rows if row.label != "b"}
    assert set(draw_shots(reduced, shots, seed).rows) == expected


@given(generate_manifests("fold0", "fold1", "fold2"), SHOTS, SEEDS)
def test_the_validation_set_of_folds_pools_their_draws(manifest, shots, seed):
    draws = [draw_shots(manifest.get_fold(index), shots, seed) for index in range(3)]
    expected = sorted(row.id for draw in draws for row in draw.splits["val"])
    assert [row.id for row in draw_validation_set(manifest, shots, seed).splits["val"]] == expected


def test_a_large_group_is_drawn_no_more_often_than_a_small_one():
    manifest = build_manifest([("train", "a", group) for group in [0] * 90 + [1, 2, 3]])
    counts = Counter(draw_shots(manifest, 1, seed).rows[0].group for seed in range(400))
    assert len(counts) == 4
    assert all(70 < count < 130 for count in counts.values())


def test_shortfalls_name_the_classes():
    groups = {"few-images": [0, 1], "few-groups": [2, 2, 3], "enough": [4, 5, 6]}
    manifest = build_manifest([("train", label, group) for label in groups for group in groups[label]])
    assert list_shortfalls(manifest, 2) == []
    assert list_shortfalls(manifest, 3) == [
        "--shots 3 exceeds the training images of few-images (2), so all of them are used.",
        "--shots 3 exceeds the training groups of few-groups (2), so some drawn images share a group.",
    ]


def test_the_draw_never_changes():
    """Stored few-shot runs are read by repeating their draws."""
    manifest = Manifest.read(REPOSITORY_ROOT / "datasets/marine/manifest.csv")
    assert draw_shots(manifest, 64, 3).digest[:16] == "c47a9875015e9e6a"
