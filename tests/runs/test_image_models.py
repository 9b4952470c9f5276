"""Which built-in model images get, and that a warm start keeps its model's inputs."""

import numpy as np
import pytest

from tff_adaptive import Population
from tff_adaptive.config.config import Config
from tff_adaptive.models import architectures
from tff_adaptive.store.models import starting_model


def start(shape, dtype=np.uint8, **flags):
    x = (255 * np.random.default_rng(0).random((20, *shape))).astype(dtype)
    population = Population.from_arrays(x, np.arange(20) % 10, np.arange(20) // 10)
    return starting_model(Config.from_flags(flags).model, population.schema, None).wired.keras


@pytest.mark.parametrize(
    ("shape", "flags", "name", "centred"),
    [
        ((8, 8, 3), {}, "colour_cnn", True),
        ((8, 8, 3), {"model": "uncentred_mlp"}, "mlp", False),
        ((4, 4, 3), {}, "mlp", True),
        ((28, 28, 1), {"model": "mlp"}, "mlp", True),
        ((28, 28, 1), {"preset": "tff_tutorial"}, "mlp", False),
        ((8, 8, 3), {"dtype": np.float32}, "mlp", False),
    ],
)
def test_the_choice(shape, flags, name, centred):
    model = start(shape, **flags)
    assert (model.name, architectures.centres_pixels(model)) == (name, centred)


@pytest.mark.parametrize("build", [architectures.uncentred_mlp, architectures.centred_mlp])
def test_a_warm_start_computes_what_its_initial_model_did(build, tmp_path):
    earlier, x = build((4, 4, 1), 10), np.random.default_rng(0).random((3, 4, 4, 1))
    earlier.save(tmp_path / "earlier.keras")
    model = start((4, 4, 1), model="mlp", initial_model=str(tmp_path / "earlier.keras"))
    np.testing.assert_array_equal(model(x), earlier(x))


@pytest.mark.parametrize("side", [32, 224])
def test_the_colour_model_stays_small(side):
    assert architectures.colour_cnn((side, side, 3), 10).count_params() == 26_746
