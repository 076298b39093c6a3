from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import WastebenchError
from wastebench.model_search.budgets import Budgets
from wastebench.model_search.quantities import parse_duration, parse_size

SPACES = st.sampled_from(["", " ", "  ", "\N{NO-BREAK SPACE}"])
LETTER_CASES = st.sampled_from([str, str.upper, str.lower])


def parse_time_limit(value):
    return parse_duration(value, "--time-limit", "20m")


@given(
    st.integers(1, 99_999),
    st.sampled_from([("kB", 10**3), ("k", 10**3), ("MB", 10**6), ("megabytes", 10**6), ("GB", 10**9)]),
    st.sampled_from(".,"),
    SPACES,
    LETTER_CASES,
)
def test_a_size_is_independent_of_its_spelling(hundredths, unit, decimal_mark, space, change_case):
    text = f"{space}{hundredths // 100}{decimal_mark}{hundredths % 100:02}{space}{change_case(unit[0])}{space}"
    assert parse_size(text, "--max-size") == hundredths * unit[1] // 100


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59), SPACES, LETTER_CASES)
def test_a_duration_is_the_sum_of_its_terms(hours, minutes, seconds, space, change_case):
    text = change_case(space.join([str(hours), "h", str(minutes), "min", str(seconds), "s"]))
    assert parse_time_limit(text) == parse_time_limit(timedelta(hours=hours, minutes=minutes, seconds=seconds))


@given(st.text("0123456789.,_ -+emsMBinfa", max_size=8) | st.floats())
def test_any_input_gives_a_positive_value_or_a_clear_error(value):
    try:
        assert 0 < parse_time_limit(value) < float("inf")
    except WastebenchError as error:
        message = str(error)
    else:
        return
    assert message.startswith("--time-limit must be a positive number with a unit, such as 20m")


def test_units():
    assert [parse_size(text, "") for text in ("1MiB", "1,500,000 B", ".5mb", 7)] == [2**20, 1_500_000, 500_000, 7]
    assert [parse_time_limit(text) for text in ("20m", "50ms", "500µs", 3)] == [1200, 0.05, 0.0005, 3]


@pytest.mark.parametrize("value", ["5", "1,500kB", "0MB", "-1MB", "5ms", "MB", "1.2.3MB", True, "1" * 400 + "MB"])
def test_an_ambiguous_or_invalid_size_is_rejected(value):
    with pytest.raises(WastebenchError, match="--max-size must be a positive number with a unit"):
        parse_size(value, "--max-size")


@given(st.integers(1000, 10**10), st.floats(1e-4, 100))
def test_the_suggested_flags_admit_the_file(size_bytes, latency_seconds):
    _, size, _, latency = Budgets(1, 1e-5).format_sufficient_flags(size_bytes, latency_seconds).split()
    budgets = Budgets(parse_size(size, ""), parse_time_limit(latency))
    assert not budgets.describe_violation(size_bytes, latency_seconds)
    assert budgets.list_precisions(size_bytes)
