"""The limits on an exported file's size and latency."""

import math
from dataclasses import dataclass

from ..plugin_api.protocols import Precision
from ..utils.console import format_bytes, format_latency

SIZE_TOLERANCE = 0.15  # the relative error that a candidate's expected size may have
MIN_FP32_SIZE_RATIO = 2.5  # of an fp32 file to the int8 file


@dataclass(frozen=True)
class Budgets:
    max_size_bytes: float = math.inf
    max_latency_seconds: float = math.inf

    def describe_violation(self, size_bytes: float, latency_seconds: float) -> str:
        """Return the budgets that a file exceeds, or "" if it meets both."""
        violations = []
        if size_bytes > self.max_size_bytes:
            violations.append(f"{format_bytes(size_bytes)} exceeds --max-size")
        if latency_seconds > self.max_latency_seconds:
            violations.append(f"{format_latency(latency_seconds)} exceeds --max-latency")
        return " and ".join(violations)

    def list_precisions(self, expected_size_bytes: float) -> list[Precision]:
        """Return the precisions that may meet the size budget, given the int8 file's size. The most exact is first."""
        min_size = expected_size_bytes * (1 - SIZE_TOLERANCE)
        if min_size > self.max_size_bytes:
            return []
        quantized: list[Precision] = ["int8 weights", "int8"]
        return quantized if min_size * MIN_FP32_SIZE_RATIO > self.max_size_bytes else ["fp32", *quantized]

    def format_sufficient_flags(self, size_bytes: float, latency_seconds: float) -> str:
        """Return the flags that would admit a file, with a margin for the error of its size and latency."""
        flags = []
        if size_bytes > self.max_size_bytes:
            flags.append(f"--max-size {_round_up(size_bytes * (1 + SIZE_TOLERANCE) / 1e6):g}MB")
        if latency_seconds > self.max_latency_seconds:
            flags.append(f"--max-latency {_round_up(latency_seconds * (1 + SIZE_TOLERANCE) * 1e3):g}ms")
        return " ".join(flags)


def _round_up(value: float) -> float:
    """Round up to two significant digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / step) * step
