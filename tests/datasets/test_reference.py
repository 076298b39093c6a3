import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import WastebenchError
from wastebench.datasets import reference as reference_module
from wastebench.datasets.reference import DatasetReference

REFERENCES = st.builds(
    DatasetReference,
    base_name=st.text("ab-_./ é1", min_size=1, max_size=8),
    fold_count=st.none() | st.integers(0, 999),
    sample_size=st.none() | st.integers(0, 10**8),
    version=st.none() | st.sampled_from(["1", "v12", "deadbeef", "01234567", "synthetic-v1"]),
)
FRAGMENTS = ["a", "demo", "-folds", "-sample", "@", "v", "0", "5", "deadbeef", "٣"]


@given(REFERENCES)
def test_parsing_inverts_formatting(reference):
    assert DatasetReference.parse(str(reference)) == reference


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_formatting_reproduces_any_parsed_text(text):
    assert str(DatasetReference.parse(text)) == text


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("marine-objects", ("marine-objects",)),
        ("bins-folds5-sample60@v2", ("bins", 5, 60, "v2")),
        ("demo@synthetic-v1 (synthetic)", ("demo", None, None, "synthetic-v1")),
        ("bins-sample60-folds5", ("bins-sample60", 5)),
        ("bins-sample007", ("bins-sample007",)),
        ("bins@home", ("bins@home",)),
    ],
)
def test_parses_suffixes_in_their_order(text, fields):
    assert DatasetReference.parse(text) == DatasetReference(*fields)


def test_a_registered_name_keeps_its_suffix(monkeypatch):
    monkeypatch.setattr(reference_module, "is_registered", lambda name: name == "bins-folds5")
    assert DatasetReference.parse("bins-folds5-sample9@1") == DatasetReference("bins-folds5", None, 9, "1")


def test_a_version_matches_with_or_without_its_prefix():
    matches = [DatasetReference.parse(text).matches_version("v2") for text in ("a", "a@2", "a@v2", "a@22")]
    assert matches == [True, True, True, False]
    with pytest.raises(WastebenchError, match="a is at version v2, not 22"):
        DatasetReference.parse("a@22").check_version("v2")
