"""Process-wide settings, applied before any library is imported."""

import atexit
import gc
import os

TELEMETRY_OPT_OUT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "NNCF_CI": "1",  # NNCF has no dedicated opt-out variable
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def disable_telemetry() -> None:
    """Opt out of library telemetry, in child processes too, unless the user has set the variable."""
    for name, value in TELEMETRY_OPT_OUT.items():
        os.environ.setdefault(name, value)


def tune_garbage_collector() -> None:
    """Collect less often, since imports, manifests and predictions allocate many small objects."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # skips the collections at exit, which take up to a second
