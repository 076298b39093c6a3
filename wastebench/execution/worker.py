"""Runs plugin code in a subprocess, so that a crash fails only one run and native output goes to a log file."""

import faulthandler
import io
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import cloudpickle
import loky
import psutil
from tqdm import tqdm

from ..fingerprint.import_graph import pin_sources
from ..plugin_api.specs import ModelSpec
from ..runs.entry import Entry, get_model_environment
from ..utils import hardware
from ..utils.credentials import get_known_credentials, redact_text, register_credentials
from ..utils.errors import WastebenchError, format_error
from ..utils.files import hash_bytes, hash_json
from ..utils.paths import DiskFullError, is_disk_full
from ..utils.process_setup import tune_garbage_collector
from .secret_masking import mask_log

# loky restarts a process whose memory grows by more than this. Importing TensorFlow exceeds its default.
MAX_GROWTH_BYTES = 2 * 10**9

warnings.filterwarnings("ignore", "A worker (was restarted|stopped)", module="loky")


def get_process_config(model: ModelSpec | Entry) -> tuple[dict[str, str], dict[str, bytes]]:
    """Returns the environment variables and the module sources that a process for `model` needs.

    Models with equal configurations may share a process. Different plugins never do, since frameworks can conflict.
    """
    spec, sources = (model.model, model.sources) if isinstance(model, Entry) else (model, {})
    declared_versions = (
        [component.code.static_digest for component in model.components] if isinstance(model, Entry) and sources else []
    )
    code_digest = hash_json(declared_versions, {name: hash_bytes(source) for name, source in sources.items()})[:8]
    plugin_id = f"{spec.cls.__module__.partition('.')[0]} {code_digest}"
    environment = model.environment if isinstance(model, Entry) else get_model_environment(spec)
    return dict(environment) | {"WASTEBENCH_PLUGIN": plugin_id}, sources


class Worker:
    """A subprocess pinned to `cores`. It is reused between calls, because importing a framework takes seconds."""

    def __init__(self, cores: Sequence[int] = ()) -> None:
        self._cores = cores
        self._pool: Any = None
        self._environment: dict[str, str] = {}
        self._log: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)
            self._pool = None
            if self._log:  # a process that crashed or was killed has not masked it
                mask_log(self._log)

    def submit[T](self, model: ModelSpec | Entry, function: Callable[..., T], *arguments: Any) -> Future[T]:
        environment, sources = get_process_config(model)
        for component in model.components if isinstance(model, Entry) else ():
            environment |= component.get_secret_environment()
        if environment != self._environment:
            self.stop()
            self._environment = environment
        if not self._pool:
            limits = hardware.build_cpu_quota_environment(len(self._cores)) if self._cores else {}
            limits["LOKY_MAX_MEMORY_LEAK_SIZE"] = str(MAX_GROWTH_BYTES)
            self._pool = loky.ProcessPoolExecutor(
                1,
                initializer=_initialize_process,
                initargs=(os.getpid(), self._cores, sources, get_known_credentials()),
                env=hardware.get_gpu_environment() | environment | limits,
            )
        return self._pool.submit(function, *arguments)

    def start[T](self, model: ModelSpec | Entry, log: Path, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Starts `function`, with native output and tracebacks in `log`. Pass the future to `get_result`."""
        call = cloudpickle.dumps((function, arguments))
        try:
            future = self.submit(model, call_with_log, log, call)
        except loky.BrokenProcessPool:  # the process died while idle, so restart it
            self.stop()
            future = self.submit(model, call_with_log, log, call)
        self._log = log
        return future

    def get_result[T](self, future: Future[T]) -> T:
        try:
            return future.result()
        except loky.BrokenProcessPool as error:
            self.stop()
            # loky reports the exit status only in its message.
            exit_status = re.search(r"SIG\w+|EXIT\(\d+\)", str(error).rpartition("exit codes")[2])
            hint = ", which usually means that memory ran out" if exit_status and exit_status[0] == "SIGKILL" else ""
            raise WastebenchError(
                f"its process died ({exit_status[0] if exit_status else 'no status'}){hint}."
            ) from None
        except BaseException:
            self.stop()  # the plugin may have corrupted the process's state
            raise

    def call[T](self, model: ModelSpec | Entry, log: Path, function: Callable[..., T], *arguments: Any) -> T:
        return self.get_result(self.start(model, log, function, *arguments))


class _RedactingStream(io.TextIOWrapper):
    def write(self, text: str, /) -> int:
        super().write(redact_text(text))
        return len(text)


def _initialize_process(
    parent_pid: int, cores: Sequence[int], sources: dict[str, bytes], credentials: Sequence[str]
) -> None:
    pin_sources(sources)
    register_credentials(credentials)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    # Python's own output still reaches the user, on stderr, so that a plugin's `print` can't corrupt `--json`.
    sys.stdout = sys.stderr = _RedactingStream(
        os.fdopen(os.dup(2), "wb"), errors="backslashreplace", line_buffering=True
    )
    faulthandler.enable(2)
    tune_garbage_collector()
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process leaks with a warning
    if sys.platform == "linux":
        hardware.get_available_cores()  # cached before pinning, so that cache keys and records cover all cores
        for thread in psutil.Process().threads() if cores else ():
            os.sched_setaffinity(thread.id, cores)
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer picks this process first
    threading.Thread(target=_exit_with_parent, args=(psutil.Process(parent_pid),), daemon=True).start()


def _exit_with_parent(parent: psutil.Process) -> None:
    try:
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    finally:
        os._exit(1)


def to_picklable_error(error: BaseException) -> WastebenchError:
    """Converts `error` for another process: pickling drops its cause, and a plugin's class may not unpickle there."""
    error_class = DiskFullError if is_disk_full(error) else WastebenchError
    return error_class(redact_text(format_error(error)))


def call_with_log(log: Path, call: bytes) -> Any:
    """Runs the pickled `(function, arguments)` in `call`, with file descriptors 1 and 2 redirected to `log`."""
    with log.open("ab", buffering=0) as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
        try:
            function, arguments = cloudpickle.loads(call)
            return function(*arguments)
        except BaseException as error:
            with suppress(OSError):  # the disk may be full
                stream.write(redact_text(traceback.format_exc()).encode(errors="backslashreplace"))
            raise to_picklable_error(error) from None
        finally:
            mask_log(log)
