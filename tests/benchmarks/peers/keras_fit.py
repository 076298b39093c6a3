"""keras_fit.py SYSTEM TREE EPOCHS SEED: prints the seconds so far and validation accuracy after each epoch."""

import json
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers

from wastebench_plugins.backbones.builtin import MOBILENET_V2
from wastebench_plugins.backbones.checkpoints import locate_weights
from wastebench_plugins.backbones.keras.adapter import build_network
from wastebench_plugins.networks.scratch import AlexNet
from wastebench_plugins.training.perceptron import build_dense_head

EDGE = {"fill_mode": "nearest"}


def build_frozen(classes):
    """Marin et al.'s head on MobileNetV2, which runs every epoch."""
    backbone = build_network(MOBILENET_V2, locate_weights(MOBILENET_V2), 224)
    backbone.trainable = False
    network = keras.Sequential([backbone, build_dense_head(1280, (256, 128), True, classes)])
    moves = [layers.RandomRotation(20 / 360, **EDGE), layers.RandomTranslation(0.1, 0.1, **EDGE)]
    augment = layers.Pipeline([*moves, layers.RandomShear(0.18, **EDGE), layers.RandomFlip("horizontal")])
    return network, keras.optimizers.Adam(5e-4), 16, augment


def build_finetuned(classes):
    network, _, batch_size, augment = build_frozen(classes)
    network.layers[0].trainable = True  # set on the whole network, it doesn't reach the backbone
    return network, keras.optimizers.Adam(1e-4), batch_size, augment


def build_alexnet(classes):
    return AlexNet(seed=0).build(classes), keras.optimizers.Adam(1e-4), 32, tf.identity


def build_small(classes):
    """Nnamoko et al.'s network. One transformation is drawn for a whole batch, which is the fast way in tf.data."""
    choices = [
        layers.RandomRotation(40 / 360, **EDGE),
        layers.RandomTranslation(0, 0.2, **EDGE),
        layers.RandomTranslation(0.2, 0, **EDGE),
        layers.RandomShear(0.2, **EDGE),
        layers.RandomZoom(0.2, **EDGE),
        tf.identity,
        tf.image.flip_left_right,
        tf.image.flip_up_down,
        lambda x: tf.nn.avg_pool2d(x, 3, 1, "SAME"),
        lambda x: tf.minimum(x * tf.random.uniform((), 1.1, 1.5), 255),
        lambda x: tf.image.adjust_contrast(x, 0.5),
        lambda x: x * x / 255,
        lambda x: tf.image.adjust_hue(x, 0.1),
        lambda x: tf.image.adjust_saturation(x, 3),
    ]

    def augment(images):
        drawn = tf.random.uniform((), 0, len(choices), tf.int32)
        return tf.switch_case(drawn, [lambda choice=choice: choice(images) for choice in choices])

    network = keras.Sequential([keras.Input((45, 80, 3)), layers.Rescaling(1 / 255)])
    for filters in (16, 32, 64, 128, 128):
        network.add(layers.Conv2D(filters, 3, padding="same", activation="relu"))
        network.add(layers.MaxPooling2D(2))
    for layer in (layers.Flatten(), layers.Dense(48, "relu"), layers.Dropout(0.5), layers.Dense(classes, "softmax")):
        network.add(layer)
    return network, keras.optimizers.Adadelta(1.0), 32, augment


SYSTEMS = {"frozen": build_frozen, "finetuned": build_finetuned, "alexnet": build_alexnet, "small": build_small}


def main(system, tree, epochs, seed):
    started = time.perf_counter()  # after the imports, as wastebench's training time is
    keras.utils.set_random_seed(seed)
    network, optimizer, batch_size, augment = SYSTEMS[system](len([*tree.glob("train/*")]))
    size = network.input_shape[1:3]
    train, val = (
        keras.utils.image_dataset_from_directory(tree / split, batch_size=None, image_size=size, verbose=False).cache()
        for split in ("train", "val")
    )
    train = train.shuffle(1024).batch(batch_size).map(lambda x, y: (augment(x), y), tf.data.AUTOTUNE)
    curve = []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: curve.append([time.perf_counter() - started, logs["val_accuracy"]])
    )
    network.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    train, val = train.prefetch(tf.data.AUTOTUNE), val.batch(batch_size).prefetch(tf.data.AUTOTUNE)
    network.fit(train, validation_data=val, epochs=epochs, callbacks=[record], verbose=0)
    print(json.dumps(curve))


main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
