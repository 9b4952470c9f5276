"""Products, convolutions and pooling, against NumPy in float64 and TensorFlow's own kernels."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.runtime.native import libraries


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_close(found, expected, tolerance=1e-5):
    for got, wanted in zip(found, expected, strict=True):
        assert got.shape == wanted.shape
        scale = np.abs(wanted).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def run_after_nans(pair, arrays):
    """Memory is first filled with NaN, so a kernel that read what it had not written would show."""
    pair.native([np.full_like(array, np.nan) for array in arrays])
    return pair.native(arrays)


def with_gradients(function):
    def run(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            y = function(*tensors)
        weights = tf.sin(tf.reshape(tf.range(tf.size(y), dtype=y.dtype), tf.shape(y)))
        return [y, *tape.gradient(y, tensors, output_gradients=weights)]

    return run


@pytest.mark.parametrize("turn_a", [False, True])
@pytest.mark.parametrize("turn_b", [False, True])
@pytest.mark.parametrize("usual", [None, 0, 1])
def test_a_product_of_any_size_is_numpys(pair_of, turn_a, turn_b, usual):
    pair = pair_of(lambda a, b: tf.matmul(a, b, turn_a, turn_b), [(None, None)] * 2)
    assert pair.kernels == ["product"]
    rng = np.random.default_rng(0)
    sizes = [0, 1, 2, 5, 7, 8, 9, 17, 20, 24, 25, 48, 49, 62, 64, 65, 97, 104, 200, 256, 257, 790]
    for m, n, k in [(20, 200, 784), (784, 200, 20), (3, 1600, 40), *rng.choice(sizes, (150, 3))]:
        a, b = normal(m, k), normal(k, n, seed=1)
        if usual is not None:
            a[rng.random(a.shape) < 0.8] = usual
        given = [np.ascontiguousarray(x.T if turn else x) for x, turn in ((a, turn_a), (b, turn_b))]
        assert_close(run_after_nans(pair, given), [a.astype(float) @ b])


@pytest.mark.skipif("avx512f" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
def test_avx_512_gives_the_bits_of_avx2(tmp_path):
    class Matrix(ctypes.Structure):
        _fields_ = (("data", ctypes.c_void_p), ("down", ctypes.c_int64), ("across", ctypes.c_int64))

    libraries.build([libraries.source_of(name) for name in ("op", "sparse")])
    products = []
    for wide in (0, 1):
        source = f"#define HAS_AVX_512 {wide}\n{libraries.source_of('products')}"
        path = tmp_path / f"{wide}.so"
        path.write_bytes(libraries._compile(libraries._compiler(), source))
        multiply = ctypes.CDLL(str(path)).tff_adaptive_multiply
        multiply.argtypes = [*[ctypes.c_int64] * 3, Matrix, *[ctypes.c_void_p] * 2, ctypes.c_bool]
        products.append(multiply)
    sizes = [1, 5, 16, 17, 20, 49, 62, 65, 79, 80, 200, 256, 300]
    for m, n, k in np.random.default_rng(0).choice(sizes, (100, 3)).tolist():
        a, b, sums = normal(m, k), normal(k, n, seed=1), [normal(m, n, seed=2) for _ in products]
        for multiply, c in zip(products, sums, strict=True):
            multiply(m, n, k, Matrix(a.ctypes.data, k, 1), b.ctypes.data, c.ctypes.data, True)
        np.testing.assert_array_equal(*sums)
        assert_close(sums[:1], [normal(m, n, seed=2) + a.astype(float) @ b])


def test_a_feature_that_is_0_among_ones_gets_no_gradient_at_all(pair_of):
    # AdaBound would scale the smallest residue up to a full step.
    x = np.ones((20, 40), np.float32)
    x[:, 3] = 0
    pair = pair_of(lambda x, dy: tf.matmul(x, dy, transpose_a=True), [(None, None)] * 2)
    assert not pair.native([x, normal(20, 64)])[0][3].any()


def test_an_example_of_zeros_among_ones_gives_exactly_zero(pair_of):
    x = np.ones((20, 784), np.float32)
    x[3] = 0
    assert not pair_of(tf.matmul, [(None, None)] * 2).native([x, normal(784, 200)])[0][3].any()


@pytest.mark.parametrize("units", [3, 62, 200])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.tanh])
def test_a_dense_layer_and_its_gradients(pair_of, units, activation):
    layer = with_gradients(lambda x, w, b: activation(tf.nn.bias_add(x @ w, b)))
    pair = pair_of(layer, [(None, 33), (33, units), (units,)])
    arrays = [normal(20, 33), normal(33, units) / 6, normal(units)]
    assert pair.kernels == ["product"] * 3
    assert_close(run_after_nans(pair, arrays), pair.stock(arrays))


def test_a_value_between_fused_steps_stays_if_something_else_reads_it(pair_of):
    def steps(x, w, b):
        shifted = tf.nn.bias_add(product := x @ w, b)
        return product, shifted, tf.nn.relu(shifted)

    pair = pair_of(steps, [(4, 5), (5, 6), (6,)])
    x, w, b = arrays = [normal(4, 5), normal(5, 6), normal(6)]
    assert_close(pair.native(arrays), [x @ w, x @ w + b, np.maximum(x @ w + b, 0)])


def convolution(step=1, padding="VALID", pool=None, activation=tf.nn.relu, **options):
    def layer(x, w, b):
        y = activation(tf.nn.bias_add(tf.nn.conv2d(x, w, step, padding, **options), b))
        return tf.nn.max_pool2d(y, *pool) if pool else y

    return with_gradients(layer)


def family(forward, backward=None):
    backward = backward or forward
    return [forward, f"{backward}_filter_gradient", f"{backward}_input_gradient"]


HALVED, POOL = (2, 2, "VALID"), ["pool", "pool_gradient"]


@pytest.mark.parametrize(
    ("image", "weights", "options", "kernels"),
    [
        ((26, 26, 32), (3, 3, 32, 64), {}, family("winograd")),
        ((11, 16, 16), (3, 3, 16, 24), {}, family("winograd")),
        ((9, 7, 72), (3, 3, 72, 80), {"padding": "SAME"}, family("winograd")),
        ((28, 28, 1), (3, 3, 1, 32), {}, family("patches")),
        ((28, 28, 1), (8, 8, 1, 16), {"step": 2, "padding": "SAME"}, family("patches")),
        ((9, 250, 3), (2, 5, 3, 7), {"step": [3, 1], "padding": "SAME"}, family("patches")),
        ((10, 10, 5), (1, 1, 5, 9), {"step": 4, "padding": "SAME"}, family("patches")),
        ((12, 13, 15), (3, 3, 15, 40), {"step": 2}, family("patches")),
        ((26, 26, 32), (3, 3, 32, 64), {"pool": HALVED}, family("winograd", "pooled") + POOL),
        (
            (15, 13, 16),
            (3, 5, 16, 24),
            {"pool": (3, 2, "VALID"), "padding": "SAME", "step": [2, 1], "activation": tf.tanh},
            family("patches", "pooled") + POOL,
        ),
        ((9, 9, 2), (2, 2, 2, 8), {"pool": (2, 1, "VALID")}, family("patches") + POOL),
        ((9, 9, 2), (2, 2, 2, 8), {"pool": (3, 2, "SAME")}, family("patches")),
        ((9, 9, 2), (2, 2, 2, 5), {"pool": HALVED}, family("patches")),
        ((8, 8, 4), (3, 3, 4, 8), {"padding": [(0, 0), (1, 2), (0, 1), (0, 0)]}, []),
        ((8, 8, 64), (5, 5, 64, 8), {}, []),
    ],
)
def test_a_convolution_and_its_gradients(pair_of, image, weights, options, kernels):
    shapes = [(None, *image), weights, weights[3:]]
    pair = pair_of(convolution(**options), shapes)
    assert pair.kernels == sorted(kernels)
    parameters = [normal(*weights) / 10, normal(weights[3])]
    for batch in (3, 1) if kernels else (1,):
        arrays = [normal(batch, *image), *parameters]
        expected = pair.stock(arrays)
        assert_close(run_after_nans(pair, arrays), expected)
    # oneDNN's convolution and pooling gradients abort on an empty batch, so only ours get one.
    if kernels and ("pool" in options) == ("pool" in kernels):
        expected = [each[:0] for each in expected[:2]] + list(map(np.zeros_like, parameters))
        assert_close(run_after_nans(pair, [normal(0, *image), *parameters]), expected)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), [(2, 8, 8, 8), (3, 3, 4, 8)], tf.float32),
        (lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), [(2, None, 8, 4), (3, 3, 4, 8)], tf.float32),
        (
            lambda x, w: tf.nn.conv2d(x, w, 1, "SAME", dilations=2),
            [(2, 8, 8, 4), (3, 3, 4, 8)],
            tf.float32,
        ),
        (tf.matmul, [(3, 4), (4, 5)], tf.float64),
        (tf.function(lambda a, b: a @ b, jit_compile=True), [(3, 4), (4, 5)], tf.float32),
    ],
    ids=["groups", "unknown size", "dilation", "float64", "XLA"],
)
def test_what_no_kernel_suits_is_left_to_tensorflow(pair_of, function, shapes, dtype):
    assert pair_of(function, shapes, dtype=dtype).kernels == []


@pytest.mark.parametrize("window", [HALVED, (3, 2, "VALID"), (2, 3, "VALID")])
def test_pooling_gives_a_tie_to_the_same_pixel_as_tensorflow(pair_of, window):
    pool = with_gradients(lambda x: tf.nn.max_pool2d(tf.nn.relu(x), *window))
    pair = pair_of(pool, [(None, 8, 10, 16)])
    x = normal(2, 8, 10, 16).round()
    assert pair.kernels == POOL
    assert_close(run_after_nans(pair, [x]), pair.stock([x]), 1e-6)


@pytest.mark.parametrize("channels", [1, 16])
def test_a_nan_is_not_lost_in_a_relu_or_a_pooling(pair_of, channels):
    shapes = [(1, 10, 10, channels), (3, 3, channels, 16), (16,)]
    arrays = [normal(*shape) for shape in shapes]
    arrays[0][0, 0, 0, 0] = np.nan
    assert np.isnan(pair_of(convolution(pool=HALVED), shapes).native(arrays)[0][0, 0, 0]).all()


def test_sizes_that_do_not_fit_are_an_error(pair_of):
    pair = pair_of(lambda x, w, b: tf.nn.bias_add(x @ w, b), [(None, None), (None, None), (None,)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="sizes do not allow"):
        pair.native([normal(2, 3), normal(4, 5), normal(5)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="sizes do not allow"):
        pair.native([normal(3), normal(3, 5), normal(5)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="bias does not fit"):
        pair.native([normal(2, 3), normal(3, 5), normal(4)])
    pair = pair_of(lambda x, w: tf.nn.conv2d(x, w, 1, "SAME"), [(2, 8, 8, 4), (3, 3, 4, 8)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape that its graph"):
        pair.native([normal(2, 7, 8, 4), normal(3, 3, 4, 8)])


@pytest.mark.skipif("avx512f" not in Path("/proc/cpuinfo").read_text(), reason="needs AVX-512")
def test_avx_512_skips_the_background_with_the_bits_of_avx2(tmp_path):
    product = """
    void product(Size m, Size n, Size k, const float *a, const float *b, float *c) {
      int32_t starts[m + 1], offsets[m * k + LANES_512];
      float values[m * k + LANES_512];
      Lists lists = {starts, offsets, values};
      list_rows(lists, m, k, a, k, 1, n);
      combine(lists, 0, m, b, n, (Rows){c, n}, (Rows){c, n});
    }"""
    libraries.build([libraries.source_of("op")])
    for wide in (0, 1):
        # Hidden, or both would call whichever copy the process loaded first.
        head = f'#define HAS_AVX_512 {wide}\n#include "kernel.h"\n'
        head += "#pragma GCC visibility push(hidden)\n"
        source = f"{head}{libraries.source_of('sparse')}\n#pragma GCC visibility pop\n{product}"
        (tmp_path / f"{wide}.so").write_bytes(libraries._compile(libraries._compiler(), source))
    for m, n, k in [(5, 16, 32), (20, 96, 64), (3, 512, 48), (7, 200, 50)]:
        a, b = np.maximum(normal(m, k) + 1, 1), normal(k, n, seed=1)
        sums = np.zeros((2, m, n), np.float32)
        for wide, c in enumerate(sums):
            pointers = (ctypes.c_void_p(x.ctypes.data) for x in (a, b, c))
            sizes = map(ctypes.c_int64, (m, n, k))
            ctypes.CDLL(str(tmp_path / f"{wide}.so")).product(*sizes, *pointers)
        np.testing.assert_array_equal(*sums)
        assert_close(sums[:1], [(a.astype(float) - 1) @ b])
