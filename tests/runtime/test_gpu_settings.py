"""What a GPU would be told. These need none."""

import os

import tensorflow as tf

from tff_adaptive.runtime import choice, graphs
from tff_adaptive.runtime.functions import Function
from tff_adaptive.runtime.ray.worker import process_settings
from tff_adaptive.runtime.settings import RuntimeSettings


def test_memory_grows_as_needed_from_before_the_model_is_built(monkeypatch):
    monkeypatch.delenv("TF_FORCE_GPU_ALLOW_GROWTH")
    choice.prepare(RuntimeSettings(native_kernels=False))
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert process_settings()["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"


def test_no_graph_runs_with_tensor_float_32():
    tf.config.experimental.enable_tensor_float_32_execution(True)
    graphs.Runner(Function(lambda x: x @ x, tf.TensorSpec((2, 2))).graph())
    assert not tf.config.experimental.tensor_float_32_execution_enabled()
