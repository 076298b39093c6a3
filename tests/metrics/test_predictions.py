import csv
import gzip
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wastebench
from tests.helpers import make_manifest, write_file
from wastebench import WastebenchError
from wastebench.datasets.manifest import Manifest, Row
from wastebench.datasets.options import DatasetOptions
from wastebench.metrics.predictions import Predictions, read_predictions
from wastebench.selection.dataset_lookup import lookup_dataset

MANIFEST = make_manifest(["glass", "papier mâché", "glass"])
CLEAN = "id,prediction,p_glass,p_papier mâché\n0000.jpg,glass,0.75,0.25\n"
CLEAN += "0001.jpg,glass,0.5,0.5\n0002.jpg,papier mâché,0,1\n"
FILE_VARIANTS = {
    "clean": CLEAN.encode(),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "continental": CLEAN.replace(",", ";").replace("0.75;0.25", "0,75;0,25").encode(),
    "words": CLEAN.replace("p_", "P ").encode(),
    "capitals": CLEAN.upper().encode(),
    "title and gaps": ("My results, June\n\n" + CLEAN.replace("\n", "\n,,,\n")).encode(),
    "spaces": CLEAN.replace(",", " , ").encode(),
    "label": CLEAN.replace("prediction", "label").encode(),
    "beside the truth": CLEAN.replace("id,", "id,label,").replace("jpg,", "jpg,papier mâché,").encode(),
    "probabilities alone": re.sub(",(prediction|glass|papier mâché),", ",", CLEAN).encode(),
    "classes as columns": re.sub(",(prediction|glass|papier mâché),", ",", CLEAN).replace("p_", "").encode(),
    "absolute paths": CLEAN.replace("id,", "path,").replace("\n0", "\nC:\\data\\0").encode(),
    "no extensions": CLEAN.replace(".jpg", "").encode(),
    "percent": CLEAN.replace("0.75,0.25", "75%,25%").encode(),
    "pandas index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())).encode(),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_reads_common_file_variants(variant, tmp_path):
    predictions = read_predictions(write_file(tmp_path / "p.csv", FILE_VARIANTS[variant]), MANIFEST)["test"]
    assert predictions.classes.tolist() == [0, 0, 1]
    assert predictions.probabilities.tolist() == [[0.75, 0.25], [0.5, 0.5], [0, 1]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0001.jpg,glass,0.5,0.5\n", "", "missing 1 of the ids of test: 0001.jpg"),
        ("0001.jpg", "0000.jpg", "line 3: the id '0000.jpg' is repeated"),
        ("0001.jpg", "other.jpg", "line 3: the id 'other.jpg' is not a test"),
        ("jpg,glass,0.5", "jpg,glas,0.5", "line 3: the prediction 'glas' is not a class. Did you mean 'glass'"),
        ("0.5,0.5", "nan,0.5", "line 3: the probabilities"),
        ("0.5,0.5", "0.5,", "line 3: p_papier_mâché is ''"),
        ("0.5,0.5", "0,5,0,5", "line 3: 6 cells"),
        ("p_glass", "p_metal", "needs all of the columns"),
        ("prediction,p_glass,p_papier mâché", "guess,a,b", "no header row with the columns id and prediction"),
        ("0.75,0.25", "0.25,0.75", "line 2: the prediction 'glass' contradicts the probabilities"),
        ("jpg,glass,0.5", "jpg,0,0.5", "line 3: the prediction '0' is not a class. Class indices are not accepted"),
        ("p_glass,p_papier mâché", "p_0,p_1", "Class indices are not accepted"),
        ("prediction,p_glass,p_papier mâché", "guess,0,1", "Class indices are not accepted"),
    ],
)
def test_names_the_line_and_cause(old, new, message, tmp_path):
    with pytest.raises(WastebenchError, match=message):
        read_predictions(write_file(tmp_path / "p.csv", CLEAN.replace(old, new).encode()), MANIFEST)


def test_a_label_column_beside_another_class_column_is_ambiguous(tmp_path):
    text = "id,label,output\n0000.jpg,glass,glass\n0001.jpg,papier mâché,glass\n0002.jpg,glass,glass"
    with pytest.raises(WastebenchError, match="label could be the ground truth, with the predictions in output"):
        read_predictions(write_file(tmp_path / "p.csv", text.encode()), MANIFEST)


CLASS_NAMES = ["glass", "metal", "paper"]
TRUE_CLASSES, PREDICTED_CLASSES = [0, 1, 2, 0, 1, 2], [0, 0, 2, 1, 1, 0]
THREE_CLASS_MANIFEST = make_manifest([CLASS_NAMES[index] for index in TRUE_CLASSES])


def write_predictions(directory, header, row_template, label_classes=TRUE_CLASSES):
    lines = [f"id,{header}"]
    for row, (true, predicted, label) in enumerate(zip(TRUE_CLASSES, PREDICTED_CLASSES, label_classes, strict=True)):
        fields = {"row": row, "true": true, "predicted": predicted, "names": CLASS_NAMES, "label": CLASS_NAMES[label]}
        fields |= {"true_name": CLASS_NAMES[true], "predicted_name": CLASS_NAMES[predicted]}
        fields |= {"logits": np.eye(3)[predicted] * 4 - row / 7, "one_hot": np.eye(3, dtype=int)[true]}
        lines.append(f"{row:04}.jpg,{row_template.format(**fields)}")
    return write_file(directory / "p.csv", "\n".join(lines).encode())


@pytest.mark.parametrize("label_classes", [TRUE_CLASSES, [0, 1, 2, 0, 1, 1]], ids=["ground truth", "noisy truth"])
@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("pred_idx", "{predicted}"),
        ("pred_label", "LABEL_{predicted}"),
        ("x", "{predicted}.0"),
        ("true_output", "{predicted_name}"),
        ("logits", "{logits}"),
        ("score_glass,score_metal,score_paper", "{logits[0]},{logits[1]},{logits[2]}"),
    ],
)
def test_label_is_rejected_if_another_column_could_be_the_prediction(header, row_template, label_classes, tmp_path):
    file = write_predictions(tmp_path, f"label,{header}", "{label}," + row_template, label_classes)
    with pytest.raises(WastebenchError, match=f"predictions in {header.replace(',', ', ')}. Name the column"):
        read_predictions(file, THREE_CLASS_MANIFEST)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("class,output", "{label},LABEL_0"),
        ("glass,metal,paper,output", "{one_hot[0]},{one_hot[1]},{one_hot[2]},{predicted}"),
    ],
)
def test_ground_truth_in_another_format_is_not_scored(header, row_template, tmp_path):
    with pytest.raises(WastebenchError, match="could be the ground truth, with the predictions in output"):
        read_predictions(write_predictions(tmp_path, header, row_template), THREE_CLASS_MANIFEST)


@pytest.mark.parametrize(
    ("header", "row_template"),
    [
        ("expected", "{true_name}"),
        ("target", "{true}"),
        ("score", "0.9{row}"),
        ("index,file,split,notes", "{row},/data/{row:04}.png,test,"),
    ],
)
def test_label_is_scored_if_no_other_column_could_be_the_prediction(header, row_template, tmp_path):
    file = write_predictions(tmp_path, f"Label,{header}", "{label}," + row_template, PREDICTED_CLASSES)
    predictions = read_predictions(file, THREE_CLASS_MANIFEST)["test"]
    assert (predictions.classes.tolist(), predictions.source_columns) == (PREDICTED_CLASSES, ("Label",))


def test_score_prints_the_scored_column(tmp_path, capsys):
    rows = lookup_dataset("demo", DatasetOptions()).manifest.splits["test"]
    text = "id,label,pred\n" + "".join(f"{row.id},{row.label},{rows[0].label}\n" for row in rows)
    (result,) = wastebench.score(write_file(tmp_path / "p.csv", text.encode()), "demo")
    assert result.metrics["accuracy"] == pytest.approx(np.mean([row.label == rows[0].label for row in rows]))
    assert "p.csv: scoring the column 'pred' on test" in capsys.readouterr().err


def test_classes_that_differ_only_in_case_or_spacing_keep_their_columns(tmp_path):
    manifest = make_manifest(["Glass", "glass", "paper cup", "paper_cup"])
    text = Predictions(np.arange(4), np.eye(4)).to_csv(manifest, "test")
    predictions = read_predictions(write_file(tmp_path / "p.csv", text.encode()), manifest)["test"]
    assert (predictions.classes.tolist(), predictions.probabilities.tolist()) == ([0, 1, 2, 3], np.eye(4).tolist())


def test_short_chinese_text_is_decoded_as_utf_8(tmp_path):
    file = write_file(tmp_path / "p.csv", "id,prediction\n0000.jpg,秆甭掇梆秆甭\n0001.jpg,a".encode())
    assert read_predictions(file, make_manifest(["a", "秆甭掇梆秆甭"]))["test"].classes.tolist() == [1, 0]


def test_rejects_a_gzip_file_that_decompresses_past_the_limit(tmp_path):
    with pytest.raises(WastebenchError, match="limit"):
        read_predictions(write_file(tmp_path / "p.csv.gz", gzip.compress(bytes(10**7))), MANIFEST, max_bytes=10**6)


NAMES = st.text("ab,;\"=+-@' |é日", min_size=1, max_size=8).filter(lambda name: name == name.strip())


@given(st.lists(NAMES, min_size=2, max_size=8, unique=True), st.randoms())
def test_any_names_survive_a_round_trip_and_none_becomes_a_formula(ids, random):
    manifest = Manifest.from_rows(
        Row(name, name, ("=cmd", "b,c")[index % 2], "test", name) for index, name in enumerate(ids)
    )
    classes = np.array([random.randrange(2) for _ in ids])
    text = Predictions(classes, np.eye(2)[classes]).to_csv(manifest, "test")
    assert not any(cell.startswith(tuple("=+-@")) for row in csv.reader(text.splitlines()) for cell in row)
    with tempfile.TemporaryDirectory() as directory:
        predictions = read_predictions(write_file(Path(directory, "p.csv"), text.encode()), manifest)["test"]
    assert predictions.classes.tolist() == predictions.probabilities.argmax(axis=1).tolist() == classes.tolist()


@given(st.binary(max_size=60), st.sampled_from([b"", b"id,prediction\n"]))
def test_any_bytes_give_a_clear_error(data, header):
    with tempfile.TemporaryDirectory() as directory, pytest.raises(WastebenchError):
        read_predictions(write_file(Path(directory, "p.csv"), header + data), MANIFEST)
