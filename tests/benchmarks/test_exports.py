"""Prints the rows of the table of sizes and latencies in docs/export.md."""

import pytest

import wastebench
from wastebench.utils.markdown import format_markdown_table

HEADER = ["Run", "File", "Precision", "Size", "Agreement", "Accuracy", "Latency"]


@pytest.mark.parametrize(("model", "sample"), [("tiny-mobilenet", 800), ("mobilenetv2-lr", None), ("siglip2-svm", 200)])
def test_exports(model, sample, shared_data, benchmark, capsys, tmp_path):
    wastebench.fetch_dataset("compostnet", shared_data / "compostnet")
    (result,) = wastebench.evaluate(model, "compostnet", sample=sample, split="val")
    records = benchmark.pedantic(
        lambda: [wastebench.export(result, runtime, tmp_path / runtime) for runtime in ("onnx", "litert")], rounds=1
    )
    run = f"`{model}`{f', `--sample {sample}`' if sample else ''}, {records[0].checked_images}"
    files = [file for record in records for file in record.files]
    rows = [["" if index else run, *file.format_cells()] for index, file in enumerate(files)]
    benchmark.extra_info["table"] = [HEADER, *rows]
    with capsys.disabled():
        print(f"\n\n{records[0].hardware}\n{format_markdown_table(HEADER, rows)}")
    for fp32_file, int8_file in (record.files for record in records):
        assert int8_file.size_bytes < fp32_file.size_bytes / 2
