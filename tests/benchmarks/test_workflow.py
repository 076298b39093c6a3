"""Each step of working with a custom dataset, small and large, as a command and from Python."""

import json
import os
import shutil
import time
from statistics import median

import pytest
from PIL import Image

import wastebench
from tests.helpers import COMMAND, encode_image, make_noise_image, run_cli, write_file

from .measurement import measure_process

COLOURS = ("red", "green", "blue", "grey")
MODEL = "mobilenetv2-lr size=32"  # so that the backbone doesn't hide the rest


def write_layouts(root, count, first_index=0):
    """The same images as class directories with frames' names, a zip, a table and a COCO set."""
    indices = range(first_index, first_index + count)
    names = [f"{COLOURS[index // 10 % 4]}/dive{index // 10}_frame{index % 10:06}.jpg" for index in indices]
    for index, name in enumerate(names):
        noise = make_noise_image(first_index + index, (64, 64))
        image = Image.blend(noise, Image.new("RGB", (64, 64), name.partition("/")[0]), 0.1)
        write_file(
            root / "coco" / f"{index}.jpg",
            write_file(root / "folders" / name, encode_image(image, "JPEG")).read_bytes(),
        )
    shutil.make_archive(root / "packed", "zip", root / "folders")
    rows = "".join(f"folders/{name},{name.partition('/')[0]}\n" for name in names)
    (root / "table.csv").write_text(f"path,label\n{rows}")
    coco = {
        "images": [{"id": index, "file_name": f"{index}.jpg", "width": 64, "height": 64} for index in range(count)],
        "annotations": [
            {"id": index, "image_id": index, "category_id": index % 4, "bbox": [8, 8, 40, 40]} for index in range(count)
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(COLOURS)],
    }
    (root / "coco/_annotations.coco.json").write_text(json.dumps(coco))


def generate_dataset_steps(root, out):
    """Each as a command's arguments, and as the call."""
    data = root / "folders"
    for name in ("folders", "packed.zip", "table.csv", "coco"):
        yield f"audit {name}", ["datasets", "audit", root / name], lambda name=name: wastebench.audit(root / name)
    arguments = ["evaluate", "--model", MODEL, "--dataset", data]
    yield "evaluate", arguments, lambda: wastebench.evaluate(MODEL, data)
    yield "evaluate again", arguments, lambda: wastebench.evaluate(MODEL, data)
    yield "runs", ["runs"], wastebench.list_runs
    yield (
        "audit --labels",
        ["datasets", "audit", data, "--labels", "--model", MODEL],
        lambda: wastebench.audit(data, labels=True, model=MODEL),
    )
    yield "datasets export", ["datasets", "export", data, out], lambda: wastebench.export_dataset(data, out)
    rows = "".join(f"{file},red\n" for file in out.glob("test/*/*"))
    predictions_file = write_file(out.with_suffix(".csv"), f"path,label\n{rows}".encode())
    yield (
        "score",
        ["score", predictions_file, "--dataset", data, "--model", "reds"],
        lambda: wastebench.score(predictions_file, data, model="reds"),
    )
    yield "compare", ["compare", MODEL, "reds"], lambda: wastebench.compare(MODEL, "reds")
    yield "evaluate --folds 5", [*arguments, "--folds", 5], lambda: wastebench.evaluate(MODEL, data, folds=5)
    yield "cache --prune", ["cache", "--prune"], wastebench.prune


def generate_experiment_steps(root, out):
    data, other_dataset, exported = root / "folders", root / "other/folders", out / "exported"
    arguments = ["evaluate", "--model", MODEL, "--dataset", data]
    yield "evaluate", arguments, lambda: wastebench.evaluate(MODEL, data)
    yield (
        "features",
        ["features", MODEL, "--dataset", data, "--out", out / "features.npz"],
        lambda: wastebench.extract_features(MODEL, data, out=out / "features.npz"),
    )
    yield "export", ["export", MODEL, "--out", exported], lambda: wastebench.export(MODEL, out=exported)
    yield (
        "predict DIR",
        ["predict", exported, other_dataset, "--least-certain-first", "--out", out / "review.csv"],
        lambda: wastebench.predict(exported, other_dataset, least_certain_first=True),
    )
    yield "test DIR", ["test", exported, "--dataset", other_dataset], lambda: wastebench.test(exported, other_dataset)
    yield "--corruptions", [*arguments, "--corruptions"], lambda: wastebench.evaluate(MODEL, data, corruptions=True)
    yield (
        "--shots",
        [*arguments, "--shots", "1,5,16", "--seeds", 5],
        lambda: wastebench.evaluate(MODEL, data, shots=[1, 5, 16], seeds=5),
    )
    yield (
        "--extra-train",
        [*arguments, "--extra-train", other_dataset],
        lambda: wastebench.evaluate(MODEL, data, extra_train=other_dataset),
    )
    yield (
        "report --summary",
        ["report", "--summary", "--format", "latex", "--out", out / "paper.tex"],
        lambda: wastebench.report(summary=True, format="latex", out=out / "paper.tex"),
    )
    yield "report as HTML", ["report", "--out", out / "report.html"], lambda: wastebench.report(out=out / "report.html")


@pytest.mark.parametrize("generate_steps", [generate_dataset_steps, generate_experiment_steps])
def test_every_step(generate_steps, tmp_path, monkeypatch, benchmark, print_table):
    seconds = {}

    def time_all():
        for count in (200, 5000):
            write_layouts(root := tmp_path / str(count), count)
            write_layouts(root / "other", count // 5, first_index=count)
            for interface in ("command", "Python"):
                monkeypatch.setenv("WASTEBENCH_HOME", str(root / f"home-{interface}"))
                for name, arguments, call in generate_steps(root, root / f"out-{interface}"):
                    started = time.perf_counter()
                    call() if interface == "Python" else run_cli(*arguments).check_returncode()
                    seconds.setdefault(name, []).append(time.perf_counter() - started)

    benchmark.pedantic(time_all, rounds=1)
    header = ("step", "200: command, s", "Python", "5,000: command, s", "Python")
    print_table(header, [(name, *durations) for name, durations in seconds.items()])


def test_predicting_one_image(tmp_path, monkeypatch, benchmark, print_table):
    """Compared with another installation's command, if BENCHMARK_OTHER names one."""
    image, rows = write_file(tmp_path / "new.jpg", encode_image(make_noise_image(0, (512, 384)), "JPEG")), []

    def measure_seconds(command):
        measure_process(
            [*command, "evaluate", "--json", "--model", "mobilenetv2-lr", "--dataset", "demo", "--sample", 40]
        )
        return median(
            measure_process([*command, "predict", "mobilenetv2-lr", image, "--json"]).seconds for _ in range(5)
        )

    rows.append(("this one", benchmark.pedantic(measure_seconds, [COMMAND], rounds=1)))
    if other := os.environ.get("BENCHMARK_OTHER"):
        monkeypatch.setenv("WASTEBENCH_HOME", str(tmp_path / "other"))
        rows.append(("the other", measure_seconds([other])))
    print_table(("wastebench", "seconds", "time ratio"), [(*row, rows[0][1] / row[1]) for row in rows])
