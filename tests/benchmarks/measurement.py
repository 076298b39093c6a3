"""Runs a process, and measures it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.helpers import COMMAND, REPOSITORY_ROOT

HAS_TORCH = find_spec("torch") is not None


class Measurement(NamedTuple):
    seconds: float
    cpu_seconds: float  # over all its processes
    gigabytes: float  # at the peak, over all its processes
    output: Any  # the JSON that it printed


def get_child_cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system


def measure_process(command, **variables):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, initial_cpu_seconds, peak = time.perf_counter(), get_child_cpu_seconds(), 0
        process = psutil.Popen(list(map(str, command)), env=os.environ | variables, stdout=out, stderr=err)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
                )
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - started
        out.seek(0), err.seek(0)
        assert process.returncode == 0, err.read()[-3000:]
        return Measurement(seconds, get_child_cpu_seconds() - initial_cpu_seconds, peak / 1e9, json.loads(out.read()))


def measure_evaluate(*arguments):
    return measure_process([*COMMAND, "evaluate", "--json", *arguments])


def measure_peer(script, *arguments, onednn=True):
    file = Path(__file__).parent / "peers" / f"{script}.py"
    return measure_process(
        [sys.executable, file, *arguments], PYTHONPATH=str(REPOSITORY_ROOT), TF_ENABLE_ONEDNN_OPTS=str(int(onednn))
    )
