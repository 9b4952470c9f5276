"""Our encoders compute what the transformers library's do, from the files that it saves."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import transformers
from PIL import Image
from safetensors.numpy import load_file, save_file

from tff_adaptive import hub
from tff_adaptive.models.pretrained.model import pretrained
from tff_adaptive.models.settings import NORM_OF_ENCODINGS

SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 6}
TEXT = SIZES | {"vocab_size": 20, "max_position_embeddings": 42}
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "resample": 3, "size": 16}
RESNET = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [2, 1]}


def saved(folder, kind, inputs, **settings):
    """Returns the library's outputs, once no weight is at a neutral first value."""
    model = transformers.TFAutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **settings)
    )
    model(**inputs)
    rng = np.random.default_rng(0)
    for weight in model.weights:
        noise = rng.normal(0, 0.4, weight.shape).astype(np.float32)
        weight.assign_add(np.abs(noise) if "variance" in weight.name else noise)
    model.save_pretrained(folder, safe_serialization=True)
    (folder / "preprocessor_config.json").write_text(json.dumps(SCALING))
    return model(**inputs)


def ours(folder, x):
    model = pretrained(x.shape[1:], 2, hub.Encoder.find(f"hf:{folder}"))
    return tf.keras.Model(model.input, model.layers[-1].input)(x).numpy() / NORM_OF_ENCODINGS


def assert_same_directions(found, wanted):
    wanted = np.reshape(wanted, found.shape)
    np.testing.assert_allclose(found, wanted / np.linalg.norm(wanted, axis=1)[:, None], atol=2e-5)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "mpnet"])
def test_a_text_is_the_mean_of_its_tokens_or_the_first(tmp_path, kind):
    mask = np.arange(40) < np.array([[40], [3], [11], [9]])
    pad = int(kind in ("roberta", "mpnet"))
    x = np.where(mask, np.random.default_rng(0).integers(2, 20, mask.shape), pad)
    inputs = {"input_ids": x, "attention_mask": mask.astype(int)}
    states = saved(tmp_path, kind, inputs, **TEXT, hidden_dim=6).last_hidden_state.numpy()
    assert_same_directions(ours(tmp_path, x), (states * mask[..., None]).sum(1))
    if kind == "bert":
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
        assert_same_directions(ours(tmp_path, x), states[:, 0])


def images(shape):
    """Returns pixels, and what Pillow's resizing and the encoder's scaling make of them."""
    x = np.random.default_rng(0).random((2, *shape), np.float32)
    planes = [
        [Image.fromarray(plane).resize((16, 16), 3) for plane in one]
        for one in x.transpose(0, 3, 1, 2)
    ]
    mean, spread = (np.reshape(SCALING[name], (3, 1, 1)) for name in ("image_mean", "image_std"))
    return x, {"pixel_values": np.float32((np.array(planes) - mean) / spread)}


@pytest.mark.parametrize(("kind", "shape"), [("basic", (7, 9, 1)), ("bottleneck", (40, 30, 3))])
def test_a_resnet_pools_its_last_layer(tmp_path, kind, shape):
    x, inputs = images(shape)
    wanted = saved(tmp_path, "resnet", inputs, **RESNET, layer_type=kind).pooler_output
    assert_same_directions(ours(tmp_path, x), wanted)


def test_vit_and_dinov2_give_the_class_token(tmp_path):
    (x, inputs), vit, dino = images((12, 12, 3)), tmp_path / "vit", tmp_path / "dino"
    settings = SIZES | {"image_size": 16, "patch_size": 8, "layer_norm_eps": 1e-6}
    wanted = saved(vit, "vit", inputs, **settings).last_hidden_state[:, 0]
    assert_same_directions(ours(vit, x), wanted)

    # The same function under DINOv2's names, with layer scales, as PyTorch would lay it out.
    shutil.copytree(vit, dino)
    (dino / "config.json").write_text(json.dumps(settings | {"model_type": "dinov2"}))
    names = {"_._": ".", "/": ".", "layernorm_before": "norm1", "layernorm_after": "norm2"}
    names |= {"intermediate.dense": "mlp.fc1", "attention.output": "OUT", "output.dense": "mlp.fc2"}
    names |= {"OUT": "attention.output", "kernel": "weight", "vit.": ""}
    arrays = {
        f"encoder.layer.{i}.layer_scale{n}.lambda1": np.full(8, n + 1.0)
        for i in (0, 1)
        for n in (1, 2)
    }
    for name, array in load_file(vit / "model.safetensors").items():
        if "kernel" in name:
            array = array.T if array.ndim == 2 else array.transpose(3, 2, 0, 1)
        for old, new in names.items():
            name = name.replace(old, new)
        arrays[name] = array / (2 if "attention.output" in name else 3 if "fc2" in name else 1)
    save_file({k: np.ascontiguousarray(v) for k, v in arrays.items()}, dino / "model.safetensors")
    assert_same_directions(ours(dino, x), wanted)


def test_a_list_of_words_tokenizes_as_the_library_does(tiny_encoders):
    folder, texts = tiny_encoders / "bert", ["The FILM was gréat!", "", "very " * 9]
    theirs = transformers.BertTokenizer(folder / "vocab.txt")
    wanted = theirs(texts, max_length=8, padding="max_length", truncation=True)["input_ids"]
    x, cut = hub.tokenized(hub.Encoder.find(f"hf:{folder}").tokenizer(8), texts, 8)
    assert (x.tolist(), cut) == (wanted, 1)
