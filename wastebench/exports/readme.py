"""Renders an export's README: usage, inputs and outputs, scores, abstention and training data."""

from collections import Counter
from collections.abc import Sequence

from ..datasets.dataset import Dataset
from ..datasets.pool import EXTRA
from ..inference.abstention import UNSURE, format_outcome
from ..plugin_api.protocols import ExportRequest
from ..runs.pools import read_pools
from ..runs.storage import StoredRun
from ..utils.console import format_bytes
from ..utils.markdown import format_code_span, format_markdown_table
from .client_code import JAVASCRIPT_MODULE, NODE_CLIENT, PYTHON_CLIENT, read_client
from .record import LABELS_FILE, RECORD_FILE, ExportRecord

PACKAGES = {"onnx": "onnxruntime", "litert": "ai-edge-litert"}
METRICS = {"accuracy": "Accuracy", "f1_macro": "Macro F1", "calibration_error": "Calibration error"}
OWNER_TERMS = "Those of its owner, who supplied the images"
BROWSER_EXAMPLE = f"""```js
import * as ort from "onnxruntime-web"; // or "onnxruntime-web/webgpu"
import {{ createClassifier, decodeImage }} from "./{JAVASCRIPT_MODULE}";

const record = await (await fetch("{RECORD_FILE}")).json();
const classify = await createClassifier(ort, record, record.selected);
const image = await (await fetch("image.jpg")).blob(); // or a File, or a <video> element
const {{ label, probability, reason }} = await classify(await decodeImage(image));
console.log(reason ? "{UNSURE}" : label, probability);
```"""


def render_readme(record: ExportRecord, run: StoredRun, dataset: Dataset, scores_section: Sequence[str] = ()) -> str:
    blocks = [
        f"# {format_code_span(record.entry)} on {format_code_span(record.dataset)}",
        f"An image classifier with {len(record.class_names)} classes, from run `{record.run_id}` of wastebench "
        f"{record.wastebench}. It runs without wastebench.",
        *_render_usage(record),
        *_render_interface(record),
        "## Scores",
        *(scores_section or _render_scores(run)),
        *_render_files(record),
        *_render_abstention(record),
        *_render_training_data(run, dataset),
        *_render_client_sources(record),
    ]
    return "\n\n".join(blocks) + "\n"


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"


def _render_usage(record: ExportRecord) -> list[str]:
    other_names = [file.name for file in record.files if file.name != record.selected]
    blocks = [
        "## Usage",
        f"Run `pip install {PACKAGES[record.runtime]} numpy pillow`, then `python {PYTHON_CLIENT} image.jpg`. It "
        f"prints each image's class and probability, from `{record.selected}`."
        + "".join(f" For `{name}`, add `--model {name}`." for name in other_names),
        f"In a program, `Classifier(directory).classify(image_bytes)` from `{PYTHON_CLIENT}` returns `label`, "
        f"`probability` and `reason`. It reads the classes, the preprocessing and any thresholds from `{RECORD_FILE}`.",
        "It needs Python 3.10 and Pillow 10.3, or later. It decodes an image as in training: EXIF-oriented, in 8-bit "
        "sRGB, and on white where it is transparent. For HEIC images, install `pillow-heif` and call "
        "`pillow_heif.register_heif_opener()` first.",
    ]
    if record.runtime == "onnx":
        blocks += [
            f"With Node.js 26, run `npm install onnxruntime-web sharp` in this directory, then `node {NODE_CLIENT} "
            "image.jpg`. In a browser:",
            BROWSER_EXAMPLE,
        ]
    return [*blocks, "## Inputs and outputs"]


def _render_client_sources(record: ExportRecord) -> list[str]:
    blocks = ["## Client code", f"### `{PYTHON_CLIENT}`", f"```python\n{read_client(PYTHON_CLIENT)}```"]
    for name in (JAVASCRIPT_MODULE, NODE_CLIENT) if record.runtime == "onnx" else ():
        blocks += [f"### `{name}`", f"```js\n{read_client(name)}```"]
    return blocks


def _render_interface(record: ExportRecord) -> list[str]:
    if record.runtime == "onnx":
        probabilities_shape, distance_shape = f"({len(record.class_names)},)", "()"
        rows = [
            ["`image`", "input", "uint8 (height, width, 3)", "RGB, of any size. The model resizes and normalizes it"]
        ]
    else:
        probabilities_shape, distance_shape = f"(1, {len(record.class_names)})", "(1,)"
        rows = [
            [
                f"`{name}`",
                "input",
                f"uint8 {(1, *model_input.size, 3)}",
                "RGB, resized as by `resize_image`. The model normalizes it",
            ]
            for name, model_input in zip(ExportRequest.input_names(len(record.inputs)), record.inputs, strict=True)
        ]
    rows.append(["`probabilities`", "output", f"float32 {probabilities_shape}", f"In the order of `{LABELS_FILE}`"])
    if record.references_bytes:
        rows.append(
            ["`distance`", "output", f"float32 {distance_shape}", "Cosine distance to the nearest reference embedding"]
        )
    warning = "Resize with antialiasing, as Pillow does. Other resampling methods change some predictions."
    table = format_markdown_table(["Name", "Direction", "Type", "Description"], rows)
    return [table, warning] if record.runtime == "litert" else [table]


def _render_scores(run: StoredRun) -> list[str]:
    scores = [
        [
            format_code_span(name),
            f"{set_scores.n:,}",
            *(_format_percent(set_scores.metrics.get(metric)) for metric in METRICS),
        ]
        for name, set_scores in run.record.scores.items()
    ]
    folds = run.read_manifest().fold_count
    folds_note = f" They pool {folds} folds, and this is the first fold's model." if folds else ""
    return [
        f"The run's scores.{folds_note} Expect lower scores on images that differ from the training data.",
        format_markdown_table(["Set", "Images", *METRICS.values()], scores),
    ]


def _render_files(record: ExportRecord) -> list[str]:
    files = [file.format_cells() for file in record.files]
    return [
        f"Each file was run with `preprocess` on the {record.checked_images}, where the run's accuracy is "
        f"{record.run_accuracy:.1%}. Latency is the median at batch size 1 after warm-up, decoding "
        "included, on "
        f"{format_code_span(record.hardware)}.",
        format_markdown_table(["File", "Precision", "Size", "Agreement with the run", "Accuracy", "Latency"], files),
    ]


def _render_abstention(record: ExportRecord) -> list[str]:
    if not (rule := record.rule):
        return []
    lines = [f"- {format_code_span(name)}: {format_outcome(outcome)}" for name, outcome in rule.counts.items()]
    lines += [f"- `val`, from `{file.name}`: {format_outcome(file.counts)}" for file in record.files if file.counts]
    size_note = f" The reference embeddings take {format_bytes(record.references_bytes)} of each model file."
    return [
        "## Abstention",
        f"The clients print `{UNSURE}` {rule.describe_thresholds()}, with the reason in a fourth column. "
        f"The thresholds give {rule.describe_target()}, on new images from the same source as the training images. "
        "No test image was used to select them."
        f"{size_note if record.references_bytes else ''}",
        "\n".join(lines),
    ]


def _render_training_data(run: StoredRun, dataset: Dataset) -> list[str]:
    spec, record = dataset.spec or dataset.parent_spec, run.record
    counts = Counter(row.label for row in dataset.manifest.rows if row.split == "train")
    default_terms = OWNER_TERMS if dataset.origin else "None are stated"
    facts = [
        [
            "Images",
            format_code_span(run.fingerprint.dataset_label)
            + (f": {format_code_span(spec.description)}" if spec and spec.description else ""),
        ],
        ["Terms of use", format_code_span(spec.terms, None) if spec and spec.terms else default_terms],
        ["Pretraining", format_code_span(record.pretraining) if record.pretraining else "Not stated"],
    ]
    for pool in read_pools(run.directory):
        title = "Extra training images" if pool.kind == EXTRA else "Unlabeled images"
        description = f": {format_code_span(pool.description)}" if pool.description else ""
        terms = (
            format_code_span(pool.terms, None) if pool.terms else OWNER_TERMS if pool.is_custom else "None are stated"
        )
        facts.append([title, f"{format_code_span(pool.label)}{description}. Terms of use: {terms}"])
    if record.checkpoint:
        facts.append(
            ["Pretrained weights", f"{format_code_span(record.checkpoint, None)}, whose own licence applies too"]
        )
    if record.code_url:
        facts.append(["The model's code", format_code_span(record.code_url)])
    shots_note = f" ({run.fingerprint.shots}-shot)" if run.fingerprint.shots else ""
    flags = format_code_span(run.fingerprint.flags, None)
    facts.append(["Trained with", f"{flags}{shots_note}, seed {run.fingerprint.seed}"])
    return [
        "## Training data and terms",
        "\n".join(f"- {name}: {value}" for name, value in facts),
        format_markdown_table(
            ["Class", "Training images"], [[format_code_span(name), f"{counts[name]:,}"] for name in record.class_names]
        ),
    ]
