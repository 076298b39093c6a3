"""The built-in backbones' specs."""

from functools import partial

from wastebench import BackboneSpec, Checkpoint, LearningRates, Normalisation, Resizing

from .. import versions
from . import import_lazily

INCEPTION_NORMALISATION = Normalisation((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))

_define_imagenet_cnn = partial(BackboneSpec, pretraining="ImageNet-1k", code=versions.KERAS_ARCHITECTURES)
_define_inception = partial(_define_imagenet_cnn, size=299, normalisation=INCEPTION_NORMALISATION)

# The first six have the learning rates of Marin et al.'s table 3.
VGG19 = _define_imagenet_cnn(
    name="vgg19",
    description="VGG19, from keras.applications (unverified)",
    checkpoint=Checkpoint("keras.applications", "imagenet", ("weights.h5",), on_hub=False),
    normalisation=Normalisation((103.939 / 255, 116.779 / 255, 123.68 / 255), (1 / 255,) * 3, blue_first=True),
    learning_rates=LearningRates(5e-4, 1e-5),
    keras=import_lazily("keras.architectures", "build_vgg19"),
    blocks=r"block\d",
)
INCEPTION_V3 = _define_inception(
    name="inceptionv3",
    description="Inception-v3",
    checkpoint=Checkpoint("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
    learning_rates=LearningRates(5e-4, 5e-5),
    keras=import_lazily("keras.architectures", "build_inception_v3"),
    blocks=r"mixed\d+$",
)
RESNET50 = _define_imagenet_cnn(
    name="resnet50",
    description="ResNet50",
    checkpoint=Checkpoint("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef"),
    learning_rates=LearningRates(1e-4, 5e-5),
    keras=import_lazily("keras.architectures", "load_keras_hub_preset"),
    blocks=r"stack\d_block\d+",
    code=versions.KERAS_HUB_ARCHITECTURES,
)
INCEPTION_RESNET_V2 = _define_inception(
    name="inceptionresnetv2",
    description="Inception-ResNet-v2",
    checkpoint=Checkpoint("timm/inception_resnet_v2.tf_in1k", "836b07d7d599da247de92f148c7a07fda18afced"),
    learning_rates=LearningRates(1e-3, 5e-5),
    keras=import_lazily("keras.architectures", "build_inception_resnet_v2"),
    blocks=r"mixed_\d\w|block\d+_\d+",
)
DENSENET121 = _define_imagenet_cnn(
    name="densenet121",
    description="DenseNet121",
    checkpoint=Checkpoint("timm/densenet121.tv_in1k", "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"),
    learning_rates=LearningRates(5e-4, 1e-4),
    keras=import_lazily("keras.architectures", "build_densenet121"),
    blocks=r"conv\d(?=_block)",
)
MOBILENET_V2 = _define_imagenet_cnn(
    name="mobilenetv2",
    description="MobileNetV2, the fastest",
    checkpoint=Checkpoint("timm/mobilenetv2_100.ra_in1k", "5afa12513b048c79b9147a5d210e9bdc50035481"),
    learning_rates=LearningRates(5e-4, 1e-4),
    onnx=import_lazily("onnx.architectures", "build_mobilenet_v2"),
    keras=import_lazily("keras.architectures", "build_mobilenet_v2"),
    blocks=r"expanded_conv|block_\d+",
)
INCEPTION_V4 = _define_inception(
    name="inceptionv4",
    description="Inception-v4",
    checkpoint=Checkpoint("timm/inception_v4.tf_in1k", "ad5d294cda312745a9afa433e45d9ccd956a1548"),
    learning_rates=LearningRates(1e-3, 5e-5),
    keras=import_lazily("keras.architectures", "build_inception_v4"),
    blocks=r"mixed\d+$",
)
DINOV2 = BackboneSpec(
    name="dinov2",
    description="DINOv2-small",
    checkpoint=Checkpoint("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"),
    pooling="first+mean",
    learning_rates=LearningRates(5e-4, 1e-5),
    onnx=import_lazily("onnx.architectures", "build_dinov2"),
    keras=import_lazily("keras.architectures", "build_dinov2"),
    blocks=r"layers_\d+",
    pretraining="LVD-142M, without labels",
    code=versions.KERAS_HUB_ARCHITECTURES | versions.TRANSFORMER_GRAPHS,
)
SIGLIP2 = BackboneSpec(
    name="siglip2",
    description="SigLIP 2 base, with a text encoder for zero-shot",
    checkpoint=Checkpoint(
        "google/siglip2-base-patch16-224",
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        ("config.json", "model.safetensors", "tokenizer.model"),
    ),
    resizing=Resizing("bilinear"),
    normalisation=INCEPTION_NORMALISATION,
    pooling="own",
    learning_rates=LearningRates(5e-4, 1e-5),
    onnx=import_lazily("onnx.architectures", "build_siglip"),
    keras=import_lazily("keras.architectures", "build_siglip"),
    blocks=r"encoder_block_\d+",
    text=import_lazily("onnx.architectures", "embed_siglip_prompts"),
    pretraining="WebLI, images with their captions",
    code=versions.KERAS_HUB_ARCHITECTURES | versions.TRANSFORMER_GRAPHS | versions.TEXT_ENCODER,
)
_CNNS = (VGG19, INCEPTION_V3, RESNET50, INCEPTION_RESNET_V2, DENSENET121, MOBILENET_V2, INCEPTION_V4)
BACKBONES = {backbone.name: backbone for backbone in (*_CNNS, DINOV2, SIGLIP2)}
