"""`test --merge TABLE`."""

import pytest

import wastebench
from wastebench import WastebenchError
from wastebench.datasets.merge_table import read_merge_table
from wastebench.ingest.resolver import resolve_dataset


@pytest.fixture(scope="module")
def warp():
    return resolve_dataset("warp")


def test_the_table_that_warp_ships_gives_upstreams_coarse_classes(warp):
    expected = {row.label: row.id.split("/")[2] for row in warp.manifest.rows}
    assert read_merge_table("coarse-classes.csv", warp) == expected


@pytest.mark.parametrize(
    ("rows", "cause"), [("a,b\na,c", "gives 'a' two classes"), ("a,b\nc,", "the row of 'c' needs both")]
)
def test_an_invalid_table_is_rejected(rows, cause, warp, tmp_path):
    (file := tmp_path / "table.csv").write_text(f"from,to\n{rows}\n")
    with pytest.raises(WastebenchError, match=cause):
        read_merge_table(file, warp)


def test_a_table_merges_the_classes_of_the_model_and_of_the_dataset(tmp_path, mlflow_store):
    (trained,) = wastebench.evaluate("majority", "demo")
    first, *others = trained.per_class
    (file := tmp_path / "table.csv").write_text("From;To\n" + "".join(f"{name};rest\n" for name in others))
    (merged,) = wastebench.test(trained, "demo", split="test", merge=file)
    first_count = trained.per_class[first]["support"]
    supports = {name: scores["support"] for name, scores in merged.per_class.items()}
    assert supports == {first: first_count, "rest": trained.n_test - first_count}
