"""Stops plugin code at a deadline, which is a value of `time.monotonic`."""

import math
import time
from concurrent.futures import Future, wait

from .worker import Worker


class DeadlineError(Exception):
    """Work was stopped at its deadline. It is no `WastebenchError`, since those mark a plugin as having failed."""


class DeadlineWorker(Worker):
    deadline = math.inf

    def get_result[T](self, future: Future[T]) -> T:
        if math.isfinite(self.deadline) and wait([future], max(0, self.deadline - time.monotonic())).not_done:
            self.stop()
            raise DeadlineError
        return super().get_result(future)
