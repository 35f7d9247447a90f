"""Keras `model.fit` on arrays, with default settings. Arguments: ARRAYS CANDIDATE_JSON.

Prints the rate in images/s. It does not import facecli, which configures TensorFlow.
"""

import json
import sys
import time

import keras
import numpy as np
from keras import layers


def build_model(candidate: dict, shape: tuple[int, ...], class_count: int) -> keras.Model:
    stack = [keras.Input(shape), layers.Rescaling(1 / 255)]
    for layer in candidate["layers"]:
        if "pool" in layer:
            stack += [layers.MaxPooling2D(layer["pool"])]
        elif "global_pool" in layer:
            stack += [layers.GlobalAveragePooling2D()]
        elif "dropout" in layer:
            stack += [layers.Dropout(layer["dropout"])]
        elif "dense" in layer:
            stack += [layers.Flatten(), layers.Dense(layer["dense"], "relu")]
        elif layer["batch_norm"]:
            stack += [layers.Conv2D(layer["conv"], layer["kernel"], padding="same", use_bias=False)]
            stack += [layers.BatchNormalization(), layers.ReLU()]
        else:
            stack += [layers.Conv2D(layer["conv"], layer["kernel"], 1, "same", activation="relu")]
    return keras.Sequential([*stack, layers.Dense(class_count)])


def main() -> None:
    data, candidate = np.load(sys.argv[1]), json.loads(sys.argv[2])
    images, classes = data["train"], data["train_classes"]
    model = build_model(candidate, images.shape[1:], int(classes.max()) + 1)
    model.compile(
        keras.optimizers.Adam(weight_decay=candidate["weight_decay"] or None),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    epoch_end_times: list[float] = []
    model.fit(
        images,
        classes,
        batch_size=candidate["batch_size"],
        epochs=candidate["epochs"],
        validation_data=(data["validation"], data["validation_classes"]),
        callbacks=[
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: epoch_end_times.append(time.time())
            )
        ],
        verbose=0,
    )
    print(len(images) * (len(epoch_end_times) - 1) / (epoch_end_times[-1] - epoch_end_times[0]))


if __name__ == "__main__":
    main()
