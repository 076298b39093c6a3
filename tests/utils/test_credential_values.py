"""Under an ambiguous name such as `layer_key`, the value decides whether a parameter is a credential."""

import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wastebench import ModelSpec
from wastebench.fingerprint.component import Component
from wastebench.utils import credentials
from wastebench.utils.credentials import is_credential, redact_text

IDENTIFIERS = [
    "blocks.11.norm1",
    "model.encoder.layer4.2.conv3",
    "Mixed_7c.branch3x3dbl_3b",
    "EfficientNetV2B0",
    "GlobalAveragePooling2D",
    "StatefulPartitionedCall:0",
    "ViT-B-32_laion2b_s34b_b79k",
    "ATTENTION_FEATURES",
]


class Probe:
    def __init__(self, layer_key: str = ""): ...


@pytest.fixture(autouse=True)
def isolate_known_credentials(monkeypatch):
    monkeypatch.setattr(credentials, "_known_credentials", set())


def test_each_identifier_has_a_distinct_fingerprint():
    components = [Component(ModelSpec("probe", Probe), {"layer_key": value}) for value in IDENTIFIERS]
    assert [component.fingerprint.settings["layer_key"] for component in components] == IDENTIFIERS
    assert len({component.fingerprint.config_digest for component in components}) == len(IDENTIFIERS)


@pytest.mark.parametrize("value", IDENTIFIERS)
def test_an_identifier_is_not_redacted_from_text(value):
    assert redact_text(f"layer_key={value}") == f"layer_key={value}"


@pytest.mark.parametrize("value", ["sk-MadeUp0123456789", "0123456789abcdef", "Zx9Qw2Lk-Mn4Bv7Cx_Rt5Yu1Pq"])
def test_a_short_or_delimited_token_is_a_credential(value):
    assert is_credential("service_key", value)


@given(st.uuids().map(str), st.text(string.ascii_letters + string.digits, min_size=24, max_size=64))
def test_uuids_and_long_alphanumeric_runs_are_credentials(uuid, run):
    assert all(is_credential("hf_token", value) for value in (uuid, uuid.upper(), run, f"hf_{run}"))
