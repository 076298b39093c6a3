"""The JavaScript clients, under ONNX Runtime Web, against `predict`."""

import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from PIL import ExifTags, Image

import wastebench
from tests.helpers import encode_image, make_noise_image, write_file
from tests.helpers.bare_environment import parse_client_output, run_readme
from tests.helpers.exports import assert_same_predictions, predict_top_class, train_model

pytestmark = [pytest.mark.network, pytest.mark.slow]

PACKAGES = ["onnxruntime-web@1.31.1", "sharp@0.35.6"]
MODEL_NAMES = ["model.onnx", "model-int8.onnx"]
CLASSIFY_IN_BROWSER = """async ([modelName, files]) => {
  const ort = await import("/node_modules/onnxruntime-web/dist/ort.webgpu.bundle.min.mjs");
  const { createClassifier, decodeImage } = await import("/sorter/classifier.mjs");
  const record = await (await fetch("/sorter/export.json")).json();
  const classify = await createClassifier(ort, record, `/sorter/${modelName}`, { executionProviders: ["webgpu"] });
  const predictions = [];
  for (const file of files) predictions.push(await classify(await decodeImage(await (await fetch(file)).blob())));
  return [predictions.map((p) => (p.reason ? "unsure" : p.label)), predictions.map((p) => p.probability)];
}"""


@pytest.fixture
def export(tmp_path, install_plugin, mlflow_store):
    """An export with abstention, beside the npm packages, and images that it accepts and rejects."""
    if not (npm := shutil.which("npm")):
        pytest.skip("needs Node.js")
    flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run([npm, "install", "--prefix", tmp_path, *flags, *PACKAGES], check=True)
    install_plugin("nearest_centroid")
    run_id = train_model(tmp_path / "images", model="convolutional")
    record = wastebench.export(run_id, out=tmp_path / "sorter", accuracy=0.5)
    assert [file.name for file in record.files] == MODEL_NAMES
    # Thresholds that no image is close to, since runtimes round int8 differently.
    record.rule.min_confidence, record.rule.max_distance = 0.93, 0.005
    record.write(record.directory)
    (tags := Image.Exif())[ExifTags.Base.Orientation] = 6
    files = [
        *sorted(tmp_path.glob("images/*/0.png")),
        write_file(tmp_path / "rotated.jpg", encode_image(make_noise_image(0), "JPEG", exif=tags)),
        write_file(tmp_path / "transparent.png", Image.new("RGBA", (9, 9), (255, 0, 0, 128))),
        write_file(tmp_path / "dark.png", Image.new("RGB", (9, 9), (90, 22, 22))),
        write_file(tmp_path / "grey.png", make_noise_image(1).convert("L")),
    ]
    reasons = [prediction["reason"] for prediction in wastebench.predict(record, files)]
    assert set(reasons) == {None, "low confidence", "out of distribution"}
    return record.directory, files


def test_node_client_matches_predict(export, tmp_path):
    directory, files = export
    for name in MODEL_NAMES:
        expected = predict_top_class(directory / name, files)
        output = subprocess.check_output(["node", directory / "classify.mjs", "--model", name, *files], text=True)
        assert_same_predictions(parse_client_output(output), expected)
        assert_same_predictions(run_readme(directory, files, tmp_path, ("--model", name)), expected)


@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_webgpu_client_matches_predict(export, tmp_path):
    from playwright.sync_api import sync_playwright

    directory, files = export
    urls = [f"/{file.relative_to(tmp_path).as_posix()}" for file in files]
    flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--disable-background-networking"]
    expected = {name: predict_top_class(directory / name, files) for name in MODEL_NAMES}
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            for name in MODEL_NAMES:
                assert_same_predictions(page.evaluate(CLASSIFY_IN_BROWSER, [name, urls]), expected[name])
        finally:
            server.shutdown()
