"""Messages and progress bars, on stderr so that stdout holds only results."""

import sys
from typing import Any

from .credentials import redact_text

SHORT_ID_LENGTH = 8  # characters of a run id that are displayed
METRIC_TITLES = {"accuracy": "accuracy %", "f1_macro": "macro F1", "f1_weighted": "weighted F1", "kappa": "kappa"}


def print_notice(message: str) -> None:
    print(redact_text(message), file=sys.stderr, flush=True)


def create_progress_bar(description: str, total: int | None = None, unit: str = "image", **options: Any) -> Any:
    from tqdm import tqdm

    return tqdm(desc=description, total=total, unit=unit, leave=False, disable=None, delay=1, **options)


def format_bytes(byte_count: float) -> str:
    for unit, unit_size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if byte_count >= unit_size:
            return f"{byte_count / unit_size:.{2 if byte_count < 10 * unit_size else 1}f} {unit}"
    return f"{byte_count:.0f} B"


def format_seconds(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_latency(seconds: float) -> str:
    return f"{1000 * seconds:.{1 if seconds < 0.1 else 0}f} ms"


def format_p(p: float) -> str:
    """A permutation test can't resolve a p-value below its floor, so none is printed."""
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"
