import errno
import os
import sqlite3
from contextlib import closing

import pytest

from wastebench.utils.paths import DiskFullError, is_disk_full, translate_disk_full_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (OSError(errno.ENOSPC, "a localized message"), True),
        (OSError(errno.EDQUOT, "a localized message"), True),
        (DiskFullError("from a worker"), True),
        (RuntimeError(f"weights.h5; {os.strerror(errno.ENOSPC)}"), True),
        (OSError(errno.ENOENT, "No such file", os.strerror(errno.ENOSPC)), False),
        (ValueError("the class 'disk is full' is unknown"), False),
        (sqlite3.OperationalError("no such table"), False),
    ],
)
def test_is_disk_full_follows_the_cause_chain(error, expected):
    wrapper = RuntimeError("wrapped")
    wrapper.__cause__ = error
    assert is_disk_full(error) == is_disk_full(wrapper) == expected


def test_a_cyclic_cause_chain_terminates():
    error = ValueError()
    error.__cause__ = error
    assert not is_disk_full(error)


def test_a_full_database_is_translated():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("PRAGMA max_page_count = 1")
        with pytest.raises(DiskFullError, match="cache --prune"), translate_disk_full_error():
            connection.execute("CREATE TABLE runs (id)")
