"""Keras's transfer-learning guide on EfficientNet-B0, then tf2onnx. Arguments: DIRECTORY ACCURACY.

It follows keras.io/guides/transfer_learning: two epochs on a frozen base with augmentation, then
one of fine-tuning. It stops once validation accuracy reaches ACCURACY, and prints the final value.
"""

import sys

import keras
import keras_hub
import tensorflow as tf
import tf2onnx

from pipeline.models.backbones import fetch_backbone

SHAPE = (224, 224, 3)

train, validation = keras.utils.image_dataset_from_directory(
    sys.argv[1], image_size=SHAPE[:2], batch_size=64, validation_split=0.15, subset="both", seed=0
)
augment = keras.Sequential(
    [keras.layers.RandomFlip("horizontal"), keras.layers.RandomRotation(0.1)]
)
train = train.map(lambda x, y: (augment(x), y)).prefetch(tf.data.AUTOTUNE).cache()
validation = validation.prefetch(tf.data.AUTOTUNE).cache()

weights = fetch_backbone("efficientnet_b0")
base = keras_hub.models.Backbone.from_preset(str(weights.directory))
images = keras.Input(SHAPE)
x = (images / 255 - tf.constant(weights.mean)) / tf.constant(weights.std)
x = keras.layers.GlobalAveragePooling2D()(base(x, training=False))
model = keras.Model(images, keras.layers.Dense(1)(keras.layers.Dropout(0.2)(x)))

accuracy = 0.0
for fine_tune, learning_rate, epochs in ((False, 1e-3, 2), (True, 1e-5, 1)):
    base.trainable = fine_tune
    model.compile(
        keras.optimizers.Adam(learning_rate),
        keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.BinaryAccuracy(threshold=0)],
    )
    for _ in range(epochs):
        if accuracy < float(sys.argv[2]):
            history = model.fit(train, validation_data=validation, verbose=0).history
            accuracy = history["val_binary_accuracy"][-1]

signature = [tf.TensorSpec((None, *SHAPE))]
traced = tf.function(model, input_signature=signature)
tf2onnx.convert.from_function(traced, signature, opset=18, output_path="guide.onnx")
print(accuracy)
