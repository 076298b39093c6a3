"""Downloads URLs to files, with retries, resumption by HTTP range requests, and support for `Retry-After`."""

import time
from collections.abc import Mapping
from http import HTTPStatus
from math import ceil
from pathlib import Path

import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from ..utils.console import create_progress_bar, format_seconds, print_notice
from ..utils.errors import WastebenchError
from ..utils.hardware import map_in_threads

RETRY_DELAYS = (0, 0.5, 1, 2)  # seconds before each attempt
TIMEOUT = 30  # seconds
MAX_TOTAL_WAIT = 600  # seconds of `Retry-After` per source
MAX_CONNECTIONS = 8


class DownloadError(WastebenchError):
    pass


class _RetryAfterError(Exception):
    def __init__(self, seconds: int) -> None:
        self.seconds = seconds


def download_all(urls: Mapping[Path, str], max_bytes: int) -> None:
    """Downloads the missing files in `urls`. A `Retry-After` on one connection pauses all connections."""
    total_wait = 0
    with requests.Session() as session:

        def download_target(target: Path) -> None:
            download_file(session, urls[target], target, max_bytes)

        while pending := [target for target in urls if not target.exists()]:
            try:
                if len(pending) == 1:
                    download_target(pending[0])  # on this thread, or Ctrl-C would wait for the download
                    continue
                with create_progress_bar("Downloading", len(urls), "file", initial=len(urls) - len(pending)) as bar:
                    for _ in map_in_threads(download_target, pending, 1, MAX_CONNECTIONS):
                        bar.update()
            except _RetryAfterError as error:
                total_wait += error.seconds
                wait = format_seconds(error.seconds)
                if total_wait > MAX_TOTAL_WAIT:
                    limit = format_seconds(MAX_TOTAL_WAIT)
                    raise DownloadError(f"it asks to wait {wait}, and the limit is {limit} in total") from None
                print_notice(
                    f"The server asks to wait {wait}. Waiting; if you stop now, running the command again resumes."
                )
                time.sleep(error.seconds)


def _parse_retry_after(response: requests.Response) -> int:
    """Returns the seconds to wait, or 0 if the header is invalid. The header holds seconds or a date."""
    try:
        return ceil(Retry().parse_retry_after(response.headers.get("Retry-After", "0")))
    except InvalidHeader, ValueError, OverflowError:
        return 0


def download_file(session: requests.Session, url: str, target: Path, max_bytes: int) -> None:
    """Downloads `url` to a partial file, and renames that to `target` once it is complete."""
    partial_file = target.with_name(target.name + ".part")
    partial_file.touch()
    cause = ""
    delays = list(RETRY_DELAYS)
    while delays and not target.exists():
        time.sleep(delays.pop(0))
        resume_offset = partial_file.stat().st_size
        try:
            _append_response(session, url, partial_file, max_bytes)
            partial_file.replace(target)
        except requests.HTTPError as error:
            if seconds := _parse_retry_after(error.response):
                raise _RetryAfterError(seconds) from None
            status = error.response.status_code
            cause = f"HTTP {status}"
            if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                partial_file.write_bytes(b"")
            elif status < HTTPStatus.INTERNAL_SERVER_ERROR and status != HTTPStatus.TOO_MANY_REQUESTS:
                break
        except requests.RequestException as error:
            cause = "no connection" if isinstance(error, requests.ConnectionError) else "the connection was interrupted"
            if resume_offset and partial_file.stat().st_size > resume_offset:
                delays = list(RETRY_DELAYS)  # resuming made progress, so reset the retries
    if not target.exists():
        raise DownloadError(cause)


def _append_response(session: requests.Session, url: str, partial_file: Path, max_bytes: int) -> None:
    resume_offset = partial_file.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={resume_offset}-"} if resume_offset else {})
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
        response.raise_for_status()
        if "text/html" in response.headers.get("Content-Type", ""):
            raise DownloadError("the server sent a web page")
        start = resume_offset if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        length = response.headers.get("Content-Length")
        with (
            partial_file.open("ab" if start else "wb") as stream,
            create_progress_bar(
                "Downloading", start + int(length) if length else None, "B", unit_scale=True, initial=start
            ) as bar,
        ):
            for block in response.iter_content(2**16):
                bar.update(stream.write(block))
                if stream.tell() > max_bytes:
                    stream.truncate(0)
                    raise DownloadError("the server sent far more than the expected size")
