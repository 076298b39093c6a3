"""The rule that finds credentials in parameters and text."""

import copy
import pickle
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import Secret, WastebenchError
from wastebench.utils import credentials
from wastebench.utils.credentials import has_credentials, redact_settings, redact_text, strip_url_credentials

KEY = "sk-MadeUp0123456789"


@pytest.fixture(autouse=True)
def isolate_known_credentials(monkeypatch):
    monkeypatch.setattr(credentials, "_known_credentials", set())


@pytest.mark.parametrize(
    "name",
    ["api_key", "apiKey", "APIKEY", "X-Api-Key", "token", "hf_token", "openai_key", "password", "client_secret"],
)
def test_credential_setting_is_omitted(name):
    assert redact_settings({name: KEY, "size": 8}) == {"size": 8}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", "100"),
        ("tokenizer", "bert-base-uncased-v2"),
        ("key_size", "64"),
        ("feature_key", "last_hidden_state"),
        ("pad_token", "<|endoftext|>"),
        ("author", "A. N. Other"),
        ("use_auth", True),
        ("prompt", "The secret: look at the lid. Write to someone@example.invalid"),
        ("url", "https://example.invalid/models/a@1?revision=0123456789abcdef&max_tokens=5"),
    ],
)
def test_ordinary_setting_is_unchanged(name, value):
    assert redact_settings({name: value}) == {name: value}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"retry": [{"api_key": KEY, "count": 2}]}, {"retry": [{"api_key": "REDACTED", "count": 2}]}),
        ({"Authorization": f"Bearer {KEY}"}, {"Authorization": "Bearer REDACTED"}),
        (f"https://me:{KEY}@example.invalid/v1", "https://REDACTED:REDACTED@example.invalid/v1"),
        (f"https://example.invalid/?key={KEY}&size=2", "https://example.invalid/?key=REDACTED&size=2"),
        (f'{{"api_key": "{KEY}", "size": 2', '{"api_key": "REDACTED", "size": 2'),
    ],
)
def test_nested_credential_is_redacted(value, expected):
    assert redact_settings({"client": value}) == {"client": expected}
    assert has_credentials(value)
    assert not has_credentials(expected)


@given(st.text(string.ascii_letters + string.digits + "-_.~%+", min_size=1, max_size=40))
def test_redaction_is_idempotent_and_independent_of_the_credential(key):
    redacted = redact_settings({"url": f"https://{key}@example.invalid/?access_token={key}"})
    assert redacted == redact_settings(redacted) == {"url": "https://REDACTED@example.invalid/?access_token=REDACTED"}


def test_stripped_url_keeps_its_other_parts():
    url = f"https://me:{KEY}@example.invalid/code?token={KEY}&ref=main&sig={KEY}"
    assert strip_url_credentials(url) == "https://example.invalid/code?ref=main"


def test_secret_is_pickled_as_its_variable(monkeypatch):
    assert KEY not in f"{Secret(KEY)} {Secret(KEY)!r} {pickle.dumps(Secret(KEY))}"
    assert copy.deepcopy(Secret(KEY)).get_secret_value() == KEY
    assert redact_text(f"rejected {KEY}") == "rejected REDACTED"
    secret = pickle.loads(pickle.dumps(Secret.from_env("MADE_UP_KEY")))
    with pytest.raises(WastebenchError, match="Set the environment variable MADE_UP_KEY"):
        secret.get_secret_value()
    monkeypatch.setenv("MADE_UP_KEY", KEY)
    assert secret.get_secret_value() == KEY
