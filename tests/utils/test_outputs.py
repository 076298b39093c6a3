import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from wastebench import WastebenchError
from wastebench.utils import outputs
from wastebench.utils.outputs import check_output, is_unchanged_output, write_output, write_outputs

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links, pipes and modes")


def write_file(path, text, **options):
    with write_output(Path(path), **options) as temporary_path:
        temporary_path.write_text(text)


def read_directory():
    return {path.name: path.is_file() and path.read_text() for path in Path().iterdir()}


def test_an_output_is_replaced_until_it_is_edited():
    write_file("a.csv", "first")
    write_file("a.csv", "second")
    Path("a.csv").write_text("edited")
    with pytest.raises(WastebenchError, match=r"a\.csv exists.*--overwrite"):
        write_file("a.csv", "third")
    assert read_directory() == {"a.csv": "edited"}
    write_file("a.csv", "third", overwrite=True)
    write_file("a.csv", "fourth")
    assert read_directory() == {"a.csv": "fourth"}


def test_a_copy_of_an_output_belongs_to_the_user():
    write_file("a.csv", "first")
    Path("a.csv").copy("labels.csv")
    with pytest.raises(WastebenchError, match="--overwrite"):
        check_output(Path("labels.csv"))


@pytest.mark.parametrize("name", ["a.csv", "new/directory/a.csv"])
def test_an_interrupt_changes_nothing(name):
    write_file("a.csv", "first")
    with pytest.raises(KeyboardInterrupt), write_output(Path(name)) as temporary_path:  # noqa: PT012
        temporary_path.write_text("partial")
        raise KeyboardInterrupt
    assert read_directory() == {"a.csv": "first"}


def test_a_kill_keeps_the_file_and_the_next_write_removes_the_staging_directory():
    write_file("a.csv", "first")
    program = (
        "import os, pathlib, wastebench.utils.outputs as outputs\n"
        "with outputs.write_output(pathlib.Path('a.csv')) as path: path.write_text('partial'); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert sorted(read_directory().values(), key=str) == [False, "first"]
    write_file("a.csv", "second")
    assert read_directory() == {"a.csv": "second"}


def test_a_file_that_appears_during_the_work_rejects_the_whole_group():
    with pytest.raises(WastebenchError, match=r"b\.bib exists"), write_outputs([Path("a.tex"), Path("b.bib")]) as paths:  # noqa: PT012
        for path in paths:
            path.write_text("generated")
        Path("b.bib").write_text("user")
    assert read_directory() == {"b.bib": "user"}


def test_inputs_and_directories_are_rejected_even_with_overwrite():
    write_file("data/labels.csv", "first")
    for name, message in (("data/labels.csv", "an input"), ("data", "is a directory"), ("data/labels.csv/a", "not a")):
        with pytest.raises(WastebenchError, match=message):
            check_output(Path(name), overwrite=True, inputs=["absent", "data/../data/labels.csv"])


@posix_only
def test_a_symbolic_link_and_the_file_mode_are_kept():
    Path("target.csv").write_text("user")
    Path("target.csv").chmod(0o600)
    Path("link.csv").symlink_to("target.csv")
    with pytest.raises(WastebenchError, match="--overwrite"):
        write_file("link.csv", "first")
    write_file("link.csv", "first", overwrite=True)
    assert Path("link.csv").is_symlink()
    assert (Path("target.csv").read_text(), Path("target.csv").stat().st_mode & 0o777) == ("first", 0o600)


@posix_only
def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe.csv")
    with open(os.open("pipe.csv", os.O_RDONLY | os.O_NONBLOCK)) as reader:  # noqa: PTH123
        write_file("pipe.csv", "rows")
        assert reader.read() == "rows"
    assert Path("pipe.csv").is_fifo()


def test_concurrent_writers_leave_one_complete_replaceable_file():
    texts = [str(index) * 1000 for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: write_file("a.csv", text), texts * 5))
    assert read_directory() in [{"a.csv": text} for text in texts]
    assert is_unchanged_output(Path("a.csv"))


def test_the_ledger_is_bounded(monkeypatch, data_directory):
    monkeypatch.setattr(outputs, "MAX_LEDGER_ENTRIES", 3)
    for index in range(6):
        write_file(f"{index}.csv", "text")
        for entry in data_directory.glob(".wastebench/outputs/*"):
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert len(list(data_directory.glob(".wastebench/outputs/*"))) == 3
    assert is_unchanged_output(Path("5.csv"))
