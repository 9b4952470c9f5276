import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.models.additive import additive


@pytest.mark.parametrize(("numbers", "gives_logits", "wanted"), [(2, True, 6), (40, False, 50)])
def test_the_last_layers_inputs_are_centred_and_have_one_norm(numbers, gives_logits, wanted):
    rng, rows = np.random.default_rng(0), 20_000
    names = [*(f"n{i}" for i in range(numbers)), "n0[gap]", *(f"town={i}" for i in range(30))]
    towns = np.eye(30)[rng.integers(30, size=rows)]
    x = np.c_[rng.normal(size=(rows, numbers)), np.zeros(rows), towns]
    model = additive((len(names),), 2, names, gives_logits)
    inputs = tf.keras.Model(model.input, model.layers[-1].input)(x).numpy()
    assert np.abs(inputs.mean(axis=0)).max() < 0.05
    assert np.square(inputs).sum(axis=1).mean() == pytest.approx(wanted, rel=0.04)
