import os
from pathlib import Path

import pytest
from tabulate import tabulate

import wastebench
from wastebench.ingest.resolver import resolve_dataset


@pytest.fixture
def fetch_published(tmp_path, request):
    """Fetches a dataset, and lays the same files out as SPLIT/CLASS/FILE for the peers."""

    def fetch_published(name):
        if name == "compostnet":
            source = request.getfixturevalue("shared_data") / name
        elif not (source := os.environ.get("BENCHMARK_SEKAR")):
            pytest.skip("set BENCHMARK_SEKAR to the full path of a copy of Sekar's images")
        wastebench.fetch_dataset(name, Path(source))
        dataset = resolve_dataset(name)
        for row in dataset.manifest.rows:
            (directory := tmp_path / name / row.split / row.label).mkdir(parents=True, exist_ok=True)
            (directory / f"{row.sha256}.jpg").write_bytes(dataset.store.read(row.sha256))
        return tmp_path / name

    return fetch_published


@pytest.fixture
def print_table(benchmark, capsys, request):
    def print_table(header, rows):
        benchmark.extra_info["table"] = [header, *rows]
        with capsys.disabled():
            print(f"\n\n{request.node.name}\n{tabulate(rows, header, floatfmt='.2f')}")

    return print_table
