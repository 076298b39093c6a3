"""Hardware descriptions, GPU detection and thread pools."""

import subprocess
import sys
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest

import wastebench
from tests.helpers import create_cache, encode_image, make_noise_image
from wastebench import CodeVersion
from wastebench.datasets.demo import create_demo_dataset
from wastebench.execution.job import Job
from wastebench.execution.run_job import execute_job
from wastebench.runs.entry import make_entries
from wastebench.runs.record import RunRecord
from wastebench.utils import hardware
from wastebench_plugins.backbones import gpu_detection
from wastebench_plugins.backbones.extractor import CacheLocation, Extractor


def mock_mac(monkeypatch, **modules):
    """Only wastebench sees the platform and the modules, since libraries would call into them."""
    mock_sys = SimpleNamespace(platform="darwin", modules=modules)
    monkeypatch.setattr(hardware, "sys", mock_sys)
    monkeypatch.setattr(hardware, "_get_processor_name", lambda cpuinfo: "Apple M3")
    monkeypatch.setattr(gpu_detection, "sys", mock_sys)


def mock_torch(allocated_bytes):
    return SimpleNamespace(
        backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: True)),
        mps=SimpleNamespace(current_allocated_memory=lambda: allocated_bytes),
    )


@pytest.mark.parametrize(
    ("modules", "used_gpu"),
    [
        ({}, False),
        ({"torch": mock_torch(0)}, False),
        ({"torch": mock_torch(4096)}, True),
    ],
)
def test_a_run_on_a_mac_records_the_device_that_it_used(modules, used_gpu, tmp_path, monkeypatch):
    (entry,), _ = make_entries(["random"], ["none"], {})
    job = Job(entry, create_demo_dataset().sample(40), 0, "val")
    mock_mac(monkeypatch, **modules)
    execute_job(job, tmp_path)
    record = RunRecord.read(tmp_path)
    assert record.used_gpu == used_gpu
    assert record.hardware == hardware.describe_hardware() + (", Metal GPU" if used_gpu else "")


def test_features_are_cached_per_device(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_detection, "has_gpu", lambda framework: True)
    images = wastebench.Images(lambda _: encode_image(make_noise_image(0)), ["0000"])

    def extract_features(value, on_gpu):
        location = CacheLocation(create_cache(tmp_path), "features", ["key"], CodeVersion({}))
        extractor = Extractor(tmp_path, location, {"torch": None} if on_gpu else {})
        extractor._cpu_runtime = extractor._gpu_runtime = lambda batch: np.full((len(batch), 1), value)
        return extractor(images).item()

    assert [extract_features(1, False), extract_features(2, True), extract_features(3, True)] == [1, 2, 2]
    mock_mac(monkeypatch)
    assert [extract_features(4, False), extract_features(5, True)] == [1, 5]


def test_the_description_names_an_apple_chip(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(
        subprocess, "check_output", lambda command, text: {"machdep.cpu.brand_string": "Apple M3 Pro\n"}[command[-1]]
    )
    assert hardware.describe_hardware().startswith("Apple M3 Pro, ")


def test_the_description_includes_the_vector_extension(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "CPUINFO", tmp_path / "cpuinfo")
    for flags, expected in (
        ("sse2", "Chip X, "),
        ("sse2 avx2", "Chip X, AVX2, "),
        ("avx2 avx512f", "Chip X, AVX-512, "),
    ):
        hardware.CPUINFO.write_text(f"model name\t: Chip  X\nflags\t\t: {flags}\n")
        assert hardware.describe_hardware().startswith(f"{expected}{len(hardware.get_available_cores())} core")


@pytest.mark.parametrize("thread_count", [1, 3])
def test_map_in_threads_is_ordered_and_reads_a_bounded_number_of_items(thread_count):
    items = count()
    results = hardware.map_in_threads(str, items, 4, thread_count=thread_count)
    assert list(islice(results, 10)) == [str(index) for index in range(10)]
    results.close()
    assert next(items) <= 12 + 4 * 2 * thread_count


def test_map_in_threads_raises_the_error_of_the_function():
    with pytest.raises(ValueError, match="'x'"):
        list(hardware.map_in_threads(int, ["1", "x"]))


def test_map_in_processes_is_ordered_and_raises_the_error_of_the_function():
    results = hardware.map_in_processes(int, ["1", "2", "3", "4", "x"], 2)
    assert list(islice(results, 4)) == [1, 2, 3, 4]
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_gpu_memory_growth_is_enabled_unless_the_user_set_it(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
    assert hardware.get_gpu_environment() == {
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "true",
    }
