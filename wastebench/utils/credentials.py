"""Finds and redacts credentials in parameter values and in text."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

REDACTED = "REDACTED"
MIN_SEARCH_LENGTH = 6  # a shorter credential would match unrelated text, so it is redacted only where it is named
MIN_RANDOM_LENGTH = 16  # random characters in a token
MAX_IDENTIFIER_LENGTH = 23  # a longer alphanumeric run is a token, even if it reads as words

_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")
_CREDENTIAL_NAME = re.compile(
    r"(secret|password|passwd|passphrase|credential|authorization|cookie)s?$|(^|_)(pwd|auth)$|^token$"
    r"|(api|access|secret|private|auth|bearer|refresh|session|account|subscription|licen[cs]e)_?(key|token)s?(_id)?$"
)
# `openai_key` and `hf_token` hold credentials, but `feature_key` and `pad_token` don't. The value decides.
_AMBIGUOUS_NAME = re.compile(r"(key|token|signature)$|(^|_)(sig|pass)$")
_TOKEN = re.compile(r"[\w+/=.:~%|-]+")
_ALPHANUMERIC_RUN = re.compile(r"[A-Za-z0-9]{6,}")
_HEXADECIMAL = re.compile(r"[0-9a-fA-F]+")
_WORD = re.compile(r"[A-Z]?[a-z]{2,}|(?<![0-9])[A-Z]{4,}(?![a-z])")
_UNPRONOUNCEABLE = re.compile(r"(?i)[^aeiouy]{4}|^[^aeiouy]+$")
_AUTH_SCHEME = re.compile(r"(?i)(bearer|basic|token) +")
_USERINFO = re.compile(r"(?<=://)[^\s/?#\"]+(?=@)")
_BEARER_TOKEN = re.compile(r"(?<=\b[Bb]earer )[\w+/=.~-]{12,}")
_ASSIGNMENT_START = re.compile(r"(?<![\w-])(?P<name>[\w-]++)(?:=|[\"']: *(?=[\"']))(?P<quote>[\"']?)")
_UNQUOTED_VALUE = re.compile(r"[^\s&;#\"']*")
_QUOTED_VALUE = re.compile(r"[^\"'\n]*")

_known_credentials: set[str] = set()


def _normalize_name(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name).lower().rstrip("_0123456789")


def is_credential_name(name: str) -> bool:
    """Whether any string under `name` is a credential: true for `api_key`, false for `max_tokens` or `key_size`."""
    return bool(_CREDENTIAL_NAME.search(_normalize_name(name)))


def _is_random_token(value: str) -> bool:
    """Whether `value` looks generated, like an API key or a UUID, and not like `blocks.11.norm1`."""
    random_runs = filter(_is_random_run, _ALPHANUMERIC_RUN.findall(value))
    return bool(_TOKEN.fullmatch(value)) and sum(map(len, random_runs)) >= MIN_RANDOM_LENGTH


def _is_random_run(run: str) -> bool:
    """Whether an alphanumeric `run` is random. Words fill most of an identifier such as `EfficientNetV2B0`."""
    word_length = sum(len(word) for word in _WORD.findall(run) if not _UNPRONOUNCEABLE.search(word))
    return word_length < 0.6 * len(run) or len(run) > MAX_IDENTIFIER_LENGTH or bool(_HEXADECIMAL.fullmatch(run))


def is_credential(name: str, value: object) -> bool:
    """Whether the entire `value` of the parameter `name` is a credential."""
    if not isinstance(value, str):
        return False
    is_ambiguous = bool(_AMBIGUOUS_NAME.search(_normalize_name(name)))
    return is_credential_name(name) or (is_ambiguous and (value == REDACTED or _is_random_token(value)))


def _replace_in_text(text: str, replace: Callable[[str], str]) -> str:
    """Apply `replace` to URL userinfo, bearer tokens, and credentials in `name=value` or `"name": "value"`."""
    parts, position = [], 0
    for start in _ASSIGNMENT_START.finditer(text):
        name = start["name"]
        if start.start() < position or not is_credential(name, REDACTED):
            continue
        delimited_value = _QUOTED_VALUE if start["quote"] else _UNQUOTED_VALUE
        value = (delimited_value if is_credential_name(name) else _TOKEN).match(text, start.end())
        if value and is_credential(name, value[0]):
            parts += [text[position : value.start()], _replace_credentials(name, value[0], replace)]
            position = value.end()
    text = "".join([*parts, text[position:]])
    text = _USERINFO.sub(lambda match: ":".join(part and replace(part) for part in match[0].split(":", 1)), text)
    return _BEARER_TOKEN.sub(lambda match: replace(match[0]), text)


def _replace_credentials(name: str, value: Any, replace: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        inherits_name = is_credential_name(name)
        return {key: _replace_credentials(name if inherits_name else str(key), value[key], replace) for key in value}
    if isinstance(value, list | tuple):
        return [_replace_credentials(name, member, replace) for member in value]
    if not isinstance(value, str) or not value:
        return value
    if is_credential(name, value):
        prefix = scheme[0] if (scheme := _AUTH_SCHEME.match(value)) else ""
        return prefix + replace(value.removeprefix(prefix))
    return _replace_in_text(value, replace)


def find_credentials(name: str, value: Any) -> list[str]:
    """Return the credentials in the JSON `value` of the parameter `name`, including `REDACTED` placeholders."""
    credentials: list[str] = []

    def collect_credential(credential: str) -> str:
        credentials.append(credential)
        return "*"  # no later pattern matches it

    _replace_credentials(name, value, collect_credential)
    return credentials


def has_credentials(value: Any) -> bool:
    """Whether a JSON value holds a credential that is not redacted."""
    return any(credential != REDACTED for credential in find_credentials("", value))


def redact_value(name: str, value: Any) -> Any:
    """Return the JSON `value` with its credentials replaced by `REDACTED`, and register them for `redact_text`."""
    register_credentials(find_credentials(name, value))
    return _replace_credentials(name, value, lambda _: REDACTED)


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Omit settings that are credentials, even unset ones, and redact credentials nested in the others."""
    redacted = {name: redact_value(name, value) for name, value in settings.items()}
    return {
        name: redacted[name]
        for name, value in settings.items()
        if not is_credential(name, "" if value is None else value)
    }


def strip_url_credentials(url: str) -> str:
    """Return `url` without userinfo or credential query parameters, so that it is still a valid link."""
    url = re.sub(rf"(?<=://)(?:{REDACTED}|:)+@", "", redact_value("", url))
    return re.sub(rf"(?<=[?&#])[\w.-]+={REDACTED}&?", "", url).rstrip("?&#") if REDACTED in url else url


def register_credentials(credentials: Iterable[str]) -> None:
    """Make `redact_text` remove `credentials` wherever they occur in this process's output."""
    for credential in credentials:
        if len(credential) >= MIN_SEARCH_LENGTH and credential != REDACTED:
            encodings = (credential, unquote(credential), quote(credential, safe="", errors="replace"))
            _known_credentials.update([*encodings, json.dumps(credential)[1:-1]])


def get_known_credentials() -> list[str]:
    """Return the registered credentials, longest first, since one may contain another."""
    return sorted(_known_credentials, key=len, reverse=True)


def redact_text(text: str) -> str:
    """Redact the registered credentials in `text`, and any that its syntax identifies."""
    for credential in get_known_credentials():
        text = text.replace(credential, REDACTED)
    return _replace_in_text(text, lambda _: REDACTED)
