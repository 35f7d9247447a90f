import numpy as np
import pytest
from PIL import Image

from pipeline.models.augmentation import Augmentation
from pipeline.models.custom_layers import Dropout, FusedBatchNorm, Resize
from pipeline.models.framework import keras
from pipeline.params.candidate import Augment
from tests.support.images import generate_image


def test_fused_batch_norm_matches_keras():
    batch = np.random.default_rng(0).normal(3, 2, (16, 8, 8, 4)).astype("f")
    fused, reference = FusedBatchNorm(), keras.layers.BatchNormalization(momentum=0.9)

    for training in (True, False):
        outputs = fused(batch, training=training), reference(batch, training=training)
        np.testing.assert_allclose(*outputs, atol=5e-3)


def test_dropout_resamples_mask_and_preserves_mean():
    layer, ones = Dropout(0.3, seed=0), np.ones((301, 333), "f")

    first, second = (layer(ones, training=True).numpy() for _ in range(2))

    assert (first == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.09, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (np.asarray(layer(ones)) == ones).all()


@pytest.mark.parametrize("size", [(13, 20), (90, 64)])
def test_resize_layer_matches_pillow(size):
    image = generate_image(0)

    actual = Resize((40, 48, 3), size)(np.asarray(image, "f")[None])[0]

    expected = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))
    assert np.abs(np.clip(actual, 0, 255) - expected).max() < 1.5


def test_flip_is_exact_and_disabled_at_inference():
    image = np.asarray(generate_image(0), "f")
    batch = np.stack([image] * 40)
    layer = Augmentation(Augment(flip=True), seed=0)

    augmented = layer(batch, training=True).numpy()

    is_mirrored = (augmented == image[:, ::-1]).all(axis=(1, 2, 3))
    assert 10 < is_mirrored.sum() < 30
    assert (augmented[~is_mirrored] == image).all()
    assert (layer(batch).numpy() == batch).all()
