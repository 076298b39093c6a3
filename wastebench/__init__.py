"""A benchmark for waste image classification. The names here are the public API."""

import lazy_loader

from .utils import process_setup

process_setup.disable_telemetry()

# __init__.pyi lists the names. Each is imported on first use, so that `wastebench --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
