"""Keras `predict` with EfficientNet-B0 on a tf.data pipeline. Argument: DIRECTORY."""

import sys
import time

import keras
import numpy as np

# Weight values do not affect the run time.
model = keras.applications.EfficientNetB0(weights=None, classes=2)
dataset = keras.utils.image_dataset_from_directory(
    sys.argv[1], labels=None, image_size=(224, 224), shuffle=False, verbose=False
)
for batch_size in (32, len(dataset.file_paths) % 32 or 32):
    model.predict(np.zeros((batch_size, 224, 224, 3), np.float32), verbose=0)
start_time = time.perf_counter()
predictions = model.predict(dataset, verbose=0)
print(len(predictions) / (time.perf_counter() - start_time))
