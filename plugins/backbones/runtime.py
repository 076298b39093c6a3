"""Runs a backbone's converted graph on the CPU, in OpenVINO."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from wastebench import WastebenchError, cores

from . import stream_check
from .storage import BackboneMetadata, get_graph_file
from .stream_check import get_reference, make_probe_images, sample_features

if TYPE_CHECKING:
    from wastebench import Images

MAX_COMPILATIONS = 3


def has_bf16() -> bool:
    """Whether the CPU supports bf16 natively. OpenVINO's emulation is slower than fp32."""
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoRuntime:
    """Runs one image per core at a time, which keeps the working set in that core's cache."""

    def __init__(self, directory: Path, bf16: bool = False) -> None:
        import openvino

        core = openvino.Core()
        preprocessor = openvino.preprocess.PrePostProcessor(core.read_model(get_graph_file(directory)))
        preprocessor.input().tensor().set_element_type(openvino.Type.u8)
        # By default, OpenVINO uses 16-bit floats on CPUs that support them.
        settings = {"PERFORMANCE_HINT": "THROUGHPUT", "INFERENCE_PRECISION_HINT": "f32"}
        if bf16 and has_bf16():
            settings["INFERENCE_PRECISION_HINT"] = "bf16"
        settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "128"  # activations per scale, with int8 weights
        # With pinning, concurrent runs would all use the machine's first cores.
        settings |= {"INFERENCE_NUM_THREADS": str(cores()), "ENABLE_CPU_PINNING": "NO"}
        self._resizing, model = BackboneMetadata.read(directory).resizing, preprocessor.build()
        self._size = model.input().shape[1]
        is_reduced = settings["INFERENCE_PRECISION_HINT"] == "bf16" or stream_check.is_quantized(model)
        tolerance = stream_check.REDUCED_PRECISION_TOLERANCE if is_reduced else stream_check.FULL_PRECISION_TOLERANCE
        stream_check.add_tag_output(model)
        probe_images, onnx_reference = make_probe_images(self._size), get_reference(directory)
        for _ in range(MAX_COMPILATIONS):
            reference = onnx_reference
            if reference is None:  # a separate compilation is the only independent result available
                self._compile_model(core, model, settings | {"PERFORMANCE_HINT": "LATENCY"})
                reference = sample_features(self.extract(probe_images))
            stream_count = self._compile_model(core, model, settings)
            if stream_check.check_streams(self._infer, stream_count, probe_images, reference, tolerance):
                return
        raise WastebenchError(
            f"OpenVINO's features for the probe images differed from the reference in {MAX_COMPILATIONS} compilations "
            f"of {get_graph_file(directory)}. Try another version of openvino or, if the file is corrupt, train again."
        )

    def _compile_model(self, core: Any, model: Any, settings: dict[str, str]) -> int:
        """Replaces the request queue, and returns the number of streams."""
        import openvino

        # The compiled model stays local: if it outlives its queue, freeing it joins threads under the GIL and can hang.
        compiled = core.compile_model(model, "CPU", settings)
        stream_count = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")
        self._queue = openvino.AsyncInferQueue(compiled, 2 * stream_count)
        return stream_count

    def __call__(self, images: Images) -> np.ndarray:
        return self.extract(images.resized(self._resizing).stream(self._size))

    def extract(self, pixels: Iterable[np.ndarray]) -> np.ndarray:
        return self._infer(pixels)[0]

    def _infer(self, pixels: Iterable[np.ndarray]) -> tuple[np.ndarray, list[int]]:
        """Returns the features of every image, and the tags of the inferences that computed them."""
        outputs: dict[int, tuple[np.ndarray, int]] = {}

        def collect(request: Any, index: int) -> None:
            outputs[index] = request.get_output_tensor(0).data[0].copy(), int(request.output_tensors[-1].data[0])

        self._queue.set_callback(collect)
        for index, image in enumerate(pixels):
            self._queue.start_async(image[None], index)
        self._queue.wait_all()
        rows, tags = zip(*(outputs[index] for index in range(len(outputs))), strict=True)
        return np.stack(rows), list(tags)
