import pickle

import pytest

from tests.helpers import write_file
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest, Row

BOXED_MANIFEST = Manifest.from_rows(
    Row(name, "hash", "x", "train", "1", box) for name, box in {"a": "", "a#1": "0 0 20 30", "a#2": "8 4 64 64"}.items()
)


@pytest.mark.parametrize("second", [Row("b", "same", "x", "test", "2"), Row("b", "other", "x", "test", "1")])
def test_a_leaking_manifest_is_rejected(second):
    with pytest.raises(WastebenchError, match="leaks"):
        Manifest.from_rows([Row("a", "same", "x", "train", "1"), second])


def test_fold_names_must_be_consecutive():
    with pytest.raises(WastebenchError, match="must be fold0, fold1"):
        Manifest.from_rows(Row(name, name, "a", name, name) for name in ("fold0", "fold1", "fold3"))


def test_boxes_round_trip_through_csv_and_pickle(tmp_path):
    assert Manifest.read(write_file(tmp_path / "m.csv", BOXED_MANIFEST.text.encode())) == BOXED_MANIFEST
    assert pickle.loads(pickle.dumps(BOXED_MANIFEST)) == BOXED_MANIFEST


def test_a_box_of_negative_width_is_rejected(tmp_path):
    with pytest.raises(WastebenchError, match=r"a#2 .*left top right bottom"):
        Manifest.read(write_file(tmp_path / "m.csv", BOXED_MANIFEST.text.replace("8 4 64", "8 4 2").encode()))
