from hypothesis import given
from hypothesis import strategies as st

from wastebench.fingerprint.identity import format_entry_flags, format_entry_label
from wastebench.selection.entry_name import EntryName

PIECES = st.sampled_from([*"ab, '\"+-.=\\", " C=", " +flips"])
STRINGS = st.lists(PIECES, min_size=1, max_size=6).map("".join).filter(lambda text: text == text.strip())
VALUES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(-1e9, 1e9), STRINGS, st.lists(st.integers(), max_size=3)
)


@given(
    st.sampled_from(["m", "a+b-svm", "org/m.1:lr"]),
    st.sampled_from(["none", "backrep+plain"]),
    st.dictionaries(st.sampled_from(["C", "size", "x_1"]), VALUES),
)
def test_a_printed_label_or_flags_parse_to_the_same_entry(model, augment, params):
    for text in (format_entry_label(model, augment, params), format_entry_flags(model, augment, params)):
        name = EntryName.parse(text)
        assert name.matches(model, augment, params)
        assert name.matches_exactly(augment, params)
        assert name.params.keys() == params.keys()


def test_a_value_is_quoted_only_if_it_would_read_as_further_settings():
    nested = format_entry_label("student", "none", {"teacher": "large C=1 +flips"})
    assert nested == 'student teacher="large C=1 +flips"'
    assert format_entry_label("student", "flips", {"teacher": "large", "C": 1}) == "student C=1 teacher=large +flips"
    assert format_entry_label("m", "none", {"prompt": "a photo of {}"}) == "m prompt=a photo of {}"
