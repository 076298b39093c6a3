"""Errors are short, and keep their cause and remedy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import WastebenchError
from wastebench.utils.errors import MAX_MESSAGE_LENGTH, format_error, format_truncated_list, truncate_message


@given(st.text(min_size=1, max_size=12))
def test_long_quoted_values_are_truncated_and_the_text_between_them_stays(pattern):
    value = pattern * 500
    message = str(WastebenchError(f"Can't read {value!r}: it conflicts with {value!r}. Remove one."))
    assert len(message) < 700
    assert message.startswith(f"Can't read {repr(value)[:50]}")
    assert ": it conflicts with " in message
    assert message.endswith(". Remove one.")


@pytest.mark.parametrize("pattern", ["x", "two words ", "line\n", "'", "' \\", '"a '])
def test_a_long_unquoted_value_is_truncated(pattern):
    error = WastebenchError(f"No such file: {pattern * 50_000}. Check the path.")
    for message, max_length in ((str(error), MAX_MESSAGE_LENGTH), (format_error(error), 600)):
        assert len(message) <= max_length
        assert message.startswith("No such file: ")
        assert message.endswith(". Check the path.")


def test_each_item_of_a_list_is_truncated():
    assert format_truncated_list(["a b" * 10_000, "c"]).endswith("a b, c")
    assert len(format_truncated_list(["a b" * 10_000, "c"])) == 303


def test_a_long_credential_is_redacted_before_truncation():
    message = f"Can't open https://user:{'s3cret' * 100}@example.org/{'a' * 400}. Check the URL."
    for text in (str(WastebenchError(message)), format_error(OSError(message))):
        assert "s3cret" not in text
        assert "REDACTED@example.org" in text


@given(st.text(max_size=300))
def test_a_short_message_is_unchanged(message):
    assert truncate_message(message) == message
