"""The version of each built-in's code, which replaces its source in every run key and cache key.

Bump a version when that component's outputs change: tests/plugins/test_versions.py fails until you do. The component
names are hashed too, so renaming one invalidates users' runs and cached features.
"""

from wastebench import CodeVersion

OPENCV = "opencv-python-headless"

BASELINES = CodeVersion({"baselines": 1})
ADAPTERS = CodeVersion({"adapters": 1})
TRAINING = CodeVersion({"training": 1}, ["keras", "tensorflow"])
NETWORKS = CodeVersion({"networks": 1}) | TRAINING

HEAD_GRAPHS = CodeVersion({}, ["onnxruntime"])
CLASSICAL_HEADS = CodeVersion({"classical heads": 1}, ["scikit-learn", "scipy"]) | HEAD_GRAPHS
NEURAL_HEADS = CodeVersion({"neural heads": 1}) | TRAINING | HEAD_GRAPHS
TEXT_HEADS = CodeVersion({"text heads": 1}, ["scipy"]) | HEAD_GRAPHS
COLOUR = CodeVersion({"colour": 1}, [OPENCV]) | CLASSICAL_HEADS

BACKBONES = CodeVersion({"backbones": 1}, ["onnx", "openvino"])
INT8 = CodeVersion({"int8": 3}, ["nncf", "onnxruntime"])
KERAS_CONVERSION = CodeVersion({}, ["keras", "tensorflow", "tf2onnx"])
KERAS_ARCHITECTURES = CodeVersion({"keras trunks": 1}) | KERAS_CONVERSION
KERAS_HUB_ARCHITECTURES = CodeVersion({}, ["keras-hub", OPENCV]) | KERAS_ARCHITECTURES
TRANSFORMER_GRAPHS = CodeVersion({"transformer graphs": 1}, [OPENCV])
TEXT_ENCODER = CodeVersion({}, ["onnxruntime", "sentencepiece"])
TORCH_CONVERSION = CodeVersion({}, ["onnxscript", "torch"])
TIMM = CodeVersion({"timm models": 1}, ["timm"]) | TORCH_CONVERSION
TRANSFORMERS = CodeVersion({"transformers models": 1}, ["transformers"]) | TORCH_CONVERSION
FINE_TUNING = CodeVersion({"fine-tuning": 1}) | KERAS_CONVERSION | NEURAL_HEADS
DISTILLATION = CodeVersion({"distillation": 2}, [OPENCV])

FLIPS = CodeVersion({"flips": 1})
TRANSFORMATIONS = CodeVersion({"transformations": 1}, [OPENCV])
BACKREP = CodeVersion({"backrep": 1}, [OPENCV])
RANDAUGMENT = CodeVersion({"randaugment": 1}, ["keras", "keras-cv", "tensorflow"])
