import errno
import io
import tarfile
import threading
import time
import zipfile
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import wastebench
from tests.helpers import REPOSITORY_ROOT, encode_image, find_free_port, make_noise_image, write_file
from wastebench import DatasetSpec, Source, WastebenchError
from wastebench.cli.main import main
from wastebench.datasets import download
from wastebench.datasets.manifest import Manifest, Row
from wastebench.datasets.store import ImageStore
from wastebench.execution.cluster.remote_storage import FileServer
from wastebench.execution.planning import plan_jobs
from wastebench.utils.files import hash_bytes

FILES = {f"set/image {index}.png": encode_image(make_noise_image(index, (300, 300))) for index in range(6)}


def make_zip(files):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return stream.getvalue()


def make_tar(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


COMPLETE_ZIP = make_zip(FILES)
BODIES = {
    "/changed": make_zip(FILES | {"set/image 0.png": encode_image(make_noise_image(99))}),
    "/page": b"<html>Sign in</html>",
    "/disguised": b"<html>Sign in</html>",
    "/half": make_zip(dict(list(FILES.items())[:3])),
    **{f"/files/{name.replace(' ', '%20')}": data for name, data in FILES.items()},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_first_request = all(path != self.path for path, _ in self.server.requests)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.path != "/no-ranges" else 0
        self.server.requests.append((self.path, start))
        if self.server.forced_responses:
            status, wait = self.server.forced_responses.pop(0)
            if status:
                self.send_response(status)
                self.send_header("Retry-After", wait)
                self.end_headers()
                return
        body = BODIES.get(self.path, COMPLETE_ZIP)[start:]
        self.send_response(
            403
            if self.path == "/forbidden"
            else 503
            if self.path == "/busy" and is_first_request
            else 206
            if start
            else 200
        )
        self.send_header("Content-Type", "text/html" if self.path == "/page" else "application/octet-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        is_truncated = self.path == "/truncated" or (self.path == "/no-ranges" and is_first_request)
        self.wfile.write(body[:10] if self.path == "/always-truncated" else body[:100_000] if is_truncated else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.forced_responses = []  # for the next requests: a status or None, and Retry-After
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def spec(tmp_path):
    manifest = Manifest.from_rows(Row(name, hash_bytes(data), "x", "train", name) for name, data in FILES.items())
    file = write_file(tmp_path / "manifest.csv", manifest.text.encode())
    return lambda *urls: DatasetSpec("tiny", file, [Source(url, 1) for url in urls], terms="Be kind.")


def assert_not_fetched(spec):
    with pytest.raises(WastebenchError, match="not fetched"):
        wastebench.verify_dataset(spec)


@pytest.mark.parametrize("path", ["/complete", "/busy", "/no-ranges", "/files/{id}"])
def test_downloads_after_printing_size_and_terms(path, server, spec, capsys, data_directory):
    wastebench.fetch_dataset(spec(server.url + path))
    assert wastebench.verify_dataset(spec()) == len(FILES)
    assert {"(about", "1", "MB)", "kind."} <= set(capsys.readouterr().err.split())
    assert not list((data_directory / "downloads").iterdir())


def test_resumes_a_connection_that_is_repeatedly_interrupted(server, spec):
    wastebench.fetch_dataset(spec(server.url + "/truncated"))
    starts = [start for _, start in server.requests]
    assert len(starts) > 3
    assert starts == sorted(set(starts))
    assert wastebench.verify_dataset(spec()) == len(FILES)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/page", "web page"),
        ("/disguised", "not a complete zip"),
        ("/forbidden", "HTTP 403"),
        ("/changed", "lacks 1 of .* set/image 0.png"),
        ("/always-truncated", "was interrupted"),
    ],
)
def test_a_bad_source_leaves_nothing_and_the_mirror_is_tried(path, cause, server, spec):
    with pytest.raises(WastebenchError, match=cause):
        wastebench.fetch_dataset(spec(server.url + path))
    assert_not_fetched(spec())
    assert wastebench.fetch_dataset(spec(server.url + path, server.url + "/complete")) == len(FILES)


def test_without_a_network_it_reports_the_url_and_the_command(server, spec):
    url = f"http://127.0.0.1:{find_free_port()}/data.zip"
    with pytest.raises(WastebenchError, match=f"{url}: no connection.*wastebench datasets fetch tiny --from"):
        wastebench.fetch_dataset(spec(url))


def test_a_full_disk_leaves_nothing(spec, tmp_path, monkeypatch, data_directory):
    from pyarrow.ipc import RecordBatchStreamWriter

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(RecordBatchStreamWriter, "write_batch", raise_disk_full)
    with pytest.raises(wastebench.WastebenchError, match="disk is full"):
        wastebench.fetch_dataset(spec(), write_file(tmp_path / "data.zip", COMPLETE_ZIP))
    assert not list(data_directory.rglob("*.arrow"))


@pytest.mark.parametrize("make_archive", [make_zip, make_tar])
def test_imports_by_hash_despite_duplicates_metadata_and_path_traversal(make_archive, spec, tmp_path):
    files = {f"{tree}/renamed-{index}": data for index, data in enumerate(FILES.values()) for tree in ("A", "a/A")}
    files = {"__MACOSX/._x.png": b"\0", "../../escaped": b"x", str(tmp_path / "absolute"): b"x"} | files
    write_file(
        tmp_path / "downloads" / ("data.zip" if make_archive is make_zip else "data.tar.gz"), make_archive(files)
    )
    assert wastebench.fetch_dataset(spec(), tmp_path / "downloads") == wastebench.verify_dataset(spec())
    assert not [*tmp_path.parent.glob("**/escaped"), *tmp_path.glob("absolute")]


def test_a_truncated_archive_leaves_the_store_intact(spec, tmp_path):
    wastebench.fetch_dataset(spec(), write_file(tmp_path / "data.zip", COMPLETE_ZIP))
    with pytest.raises(WastebenchError, match="not a complete"):
        wastebench.fetch_dataset(spec(), write_file(tmp_path / "truncated.tar.gz", make_tar(FILES)[:200_000]))
    assert wastebench.verify_dataset(spec()) == len(FILES)


def test_verify_detects_a_flipped_bit(spec, tmp_path, data_directory):
    wastebench.fetch_dataset(spec(), write_file(tmp_path / "data.zip", COMPLETE_ZIP))
    (store,) = data_directory.rglob("*.arrow")
    data = bytearray(store.read_bytes())
    data[data.index(FILES["set/image 3.png"]) + 500] ^= 1
    store.write_bytes(data)
    with pytest.raises(WastebenchError, match="Corrupt images: set/image 3"):
        wastebench.verify_dataset(spec())


@pytest.fixture
def waits(monkeypatch):
    durations = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=lambda seconds: seconds and durations.append(seconds)))
    return durations


def write_spec(tmp_path, name, files, *sources):
    manifest = Manifest.from_rows(Row(path, hash_bytes(data), "x", "train", path) for path, data in files.items())
    return DatasetSpec(name, write_file(tmp_path / f"{name}.csv", manifest.text.encode()), sources)


def get_first_files(count):
    return dict(list(FILES.items())[:count])


def list_requested_paths(server):
    return sorted(path for path, _ in server.requests)


@pytest.mark.parametrize("path", ["/complete", "/files/{id}"])
@pytest.mark.parametrize(("status", "as_date"), [(429, False), (403, False), (503, True)])
def test_honours_retry_after(path, status, as_date, server, spec, waits, capsys):
    server.forced_responses = [(status, formatdate(time.time() + 90, usegmt=True) if as_date else "90")]
    assert wastebench.fetch_dataset(spec(server.url + path)) == len(FILES)
    assert waits == [pytest.approx(90, abs=10 * as_date)]
    assert "asks to wait" in capsys.readouterr().err


def test_retry_after_is_limited_to_ten_minutes_per_source(server, spec, waits):
    server.forced_responses = [(429, "250")] * 9
    with pytest.raises(WastebenchError, match=r"asks to wait 4.2 min, and the limit is 10.0 min.*again resumes"):
        wastebench.fetch_dataset(spec(server.url + "/complete"))
    assert waits == [250, 250]


@pytest.mark.parametrize("wait", ["soon", "-5", "0", "Mon, 01 Jan 1990 00:00:00 GMT"])
def test_an_invalid_retry_after_counts_as_an_ordinary_attempt(wait, server, spec, waits):
    server.forced_responses = [(429, wait)] * 9
    with pytest.raises(WastebenchError, match="HTTP 429"):
        wastebench.fetch_dataset(spec(server.url + "/complete"))
    assert (waits, len(server.requests)) == ([], 3)


def test_a_second_fetch_requests_only_the_missing_files(server, spec, waits, monkeypatch):
    monkeypatch.setattr(download, "MAX_CONNECTIONS", 1)
    server.forced_responses = [(None, "")] * 4 + [(429, "3600")] * 2
    with pytest.raises(WastebenchError, match=r"asks to wait 60.0 min"):
        wastebench.fetch_dataset(spec(server.url + "/files/{id}"))
    server.requests.clear()
    server.forced_responses.clear()
    wastebench.fetch_dataset(spec(server.url + "/files/{id}"))
    assert (waits, list_requested_paths(server)) == ([], ["/files/set/image%204.png", "/files/set/image%205.png"])


def test_sources_complete_each_other(server, spec):
    wastebench.fetch_dataset(spec(server.url + "/changed", server.url + "/complete", server.url + "/files/{id}"))
    assert list_requested_paths(server) == ["/changed", "/files/set/image%200.png"]
    assert wastebench.verify_dataset(spec()) == len(FILES)


def test_a_downloaded_prefix_is_kept_when_another_prefix_fails(server, tmp_path):
    files = {f"{'a' if index < 3 else 'b'}/{index}.png": data for index, data in enumerate(FILES.values())}

    def make_spec(url):
        sources = [("/forbidden", "a/"), ("/half", "a/"), ("/busy", "a/"), (url, "b/")]
        return write_spec(tmp_path, "parts", files, *(Source(server.url + path, 1, prefix) for path, prefix in sources))

    with pytest.raises(WastebenchError, match="web page") as failure:
        wastebench.fetch_dataset(make_spec("/page"))
    assert "HTTP 403" not in str(failure.value)
    wastebench.fetch_dataset(make_spec("/complete"))
    assert list_requested_paths(server) == ["/complete", "/forbidden", "/half", "/page"]
    assert wastebench.verify_dataset(make_spec("")) == len(FILES)


def test_local_sources_accumulate_across_calls(spec, tmp_path, data_directory):
    archives = [
        write_file(tmp_path / f"{index}.zip", make_zip(dict(list(FILES.items())[index::3]))) for index in range(3)
    ]
    with pytest.raises(WastebenchError, match=r"lacks 4 of tiny's 6 images.*are kept"):
        wastebench.fetch_dataset(spec(), archives[0])
    assert_not_fetched(spec())
    assert wastebench.fetch_dataset(spec(), archives[1:]) == wastebench.verify_dataset(spec())
    assert not list((data_directory / "downloads").iterdir())


def test_the_command_line_repeats_from(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert main(["datasets", "fetch", "--from", str(tmp_path / "empty"), "wild", "--from", str(tmp_path / "gone")])
    assert "gone: no such directory" in capsys.readouterr().err


def test_shared_images_are_downloaded_and_stored_once(server, spec, tmp_path, data_directory):
    old = write_spec(tmp_path, "old", get_first_files(5))
    # A store as version 0.1.0 wrote it: one file, without a `.borrowed` list.
    file = data_directory / "datasets" / f"old-{Manifest.read(old.manifest).digest[:12]}.arrow"
    ImageStore(file).write((hash_bytes(data), data) for data in get_first_files(5).values())
    wastebench.fetch_dataset(old)
    wastebench.fetch_dataset(write_spec(tmp_path, "subset", get_first_files(2)))
    wastebench.fetch_dataset(spec(server.url + "/complete", server.url + "/files/{id}"))
    assert list_requested_paths(server) == ["/files/set/image%205.png"]
    assert sum(file.stat().st_size for file in data_directory.rglob("*.arrow")) < 1.05 * sum(map(len, FILES.values()))
    (new,) = data_directory.rglob("tiny-*.arrow")
    node_images = FileServer().read_images(new, FileServer().list_image_hashes(new))  # as a cluster node gets them
    assert sorted(node_images) == sorted(FILES.values())
    loaded = wastebench.load_dataset(spec())["train"]
    assert [row["image"].tobytes() for row in loaded] == [
        make_noise_image(index, (300, 300)).tobytes() for index in range(6)
    ]
    assert len(ImageStore(new).list_sibling_stores()) == 2


@pytest.mark.parametrize("failure_mode", ["deleted", "truncated"])
def test_shared_images_are_fetched_again_when_their_store_is_lost(failure_mode, server, spec, tmp_path, data_directory):
    wastebench.fetch_dataset(write_spec(tmp_path, "old", get_first_files(2), Source(server.url + "/complete", 1)))
    wastebench.fetch_dataset(spec(server.url + "/complete"))
    (file,) = data_directory.rglob("old-*.arrow")
    file.unlink() if failure_mode == "deleted" else write_file(file, file.read_bytes()[:1000])
    assert_not_fetched(spec())
    server.requests.clear()
    assert wastebench.fetch_dataset(spec(server.url + "/files/{id}")) == wastebench.verify_dataset(spec())
    assert len(server.requests) == 2


def test_a_corrupt_image_is_never_shared_and_from_repairs_it(spec, tmp_path, data_directory):
    old, archive = write_spec(tmp_path, "old", get_first_files(2)), write_file(tmp_path / "data.zip", COMPLETE_ZIP)
    wastebench.fetch_dataset(old, archive)
    (file,) = data_directory.rglob("*.arrow")
    write_file(file, file.read_bytes().replace(FILES["set/image 1.png"][500:520], bytes(20)))
    for dataset in (spec(), old):
        assert wastebench.fetch_dataset(dataset, archive) == wastebench.verify_dataset(dataset)


@pytest.mark.slow
def test_a_dataset_that_cannot_be_fetched_does_not_stop_the_others(server, tmp_path):
    splits = ["train", "val", "test"] * 2
    rows = (
        Row(name, hash_bytes(FILES[name]), "xy"[index % 2], splits[index], name) for index, name in enumerate(FILES)
    )
    file = write_file(tmp_path / "manifest.csv", Manifest.from_rows(rows).text.encode())
    gone = DatasetSpec("gone", file, [Source(server.url + "/forbidden", 1)])
    with pytest.raises(wastebench.EvaluationError, match=r"Can't download gone.*403") as failure:
        wastebench.evaluate("majority", [gone, "demo"])
    assert [result.dataset for result in failure.value.results] == ["demo"]
    unfetched = set()
    errors = [plan_jobs(["majority"], [gone], ["none"], {}, 1, "test", unfetched=unfetched)[1] for _ in range(2)]
    assert ([len(plan_errors) for plan_errors in errors], len(server.requests)) == ([1, 0], 2)


@pytest.mark.parametrize(
    "file", sorted(REPOSITORY_ROOT.glob("datasets/*/sources.toml")), ids=lambda file: file.parent.name
)
def test_published_sources_cover_every_image_and_put_archives_first(file):
    spec = DatasetSpec.from_folder(file.parent)
    assert list(spec.sources) == sorted(spec.sources, key=lambda source: source.is_by_file)
    prefixes = tuple(source.prefix for source in spec.sources if "github" in source.url)
    assert all(row.id.startswith(prefixes) for row in Manifest.read(spec.manifest).rows)
