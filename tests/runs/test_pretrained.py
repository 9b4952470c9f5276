"""Runs of `--model=hf:NAME`, on tiny encoders."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tff_adaptive
from tff_adaptive import hub
from tff_adaptive.config.encoder import with_encoder
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.learning.silos import layers as silo_layers
from tff_adaptive.models.settings import ModelSettings
from tff_adaptive.runtime.stored_features import StoredFeatures
from tff_adaptive.store.models import starting_model

WORDS = {"0": ["good", "fine", "great"], "1": ["bad", "poor", "awful"]}


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("reviews") / "reviews.csv"
    lines = ["client,text,label"]
    for i in range(600):
        label = str(rng.integers(2))
        lines.append(f"c{i % 60},it was {' '.join(rng.choice(WORDS[label], 4 + i % 9))},{label}")
    path.write_text("\n".join(lines))
    return {"data": str(path), "class_names": ["0", "1"], "verbose": False, "workers": 1}


@pytest.fixture(scope="module")
def run(reviews, tiny_encoders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    spec = f"hf:{shutil.copytree(tiny_encoders / 'bert', folder / 'bert')}"
    flags = {"model": spec, "epsilon": 8, "rounds": 20, "output_dir": folder / "run"}
    return tff_adaptive.train(**reviews, **flags), flags


def test_a_run_learns_and_stores_no_frozen_weight_but_in_its_model(run):
    result, flags = run
    assert result.summary["test_accuracy"] > 0.8 and result.summary["safe_to_share"]
    assert result.summary["frozen_download_bytes"] == 0
    folder = flags["output_dir"]
    with np.load(next(folder.glob("checkpoints/round*.npz"))) as stored:
        assert max(stored[name].size for name in stored) <= 16 * 2 + 2
    assert "own training data is outside the guarantee" in (folder / "privacy.md").read_text()
    assert (
        f"--model={hub.Encoder.find(flags['model']).spec}\n" in (folder / "flags.txt").read_text()
    )


def test_a_resumed_run_computes_no_feature_again_and_needs_the_same_encoder(
    run, reviews, monkeypatch
):
    result, flags = run
    folder = flags["output_dir"]
    monkeypatch.setattr(StoredFeatures, "_batches", None)
    again = tff_adaptive.train(**reviews, **flags, resume=True)
    for name in ("weights_sha256", "test_loss"):
        assert again.summary[name] == result.summary[name]

    (folder.with_name("bert") / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    with pytest.raises(UserError, match="have changed"):
        tff_adaptive.train(**reviews, **flags, resume=True)
    shutil.rmtree(folder.with_name("bert"))  # The model's file is all that prediction needs.
    found = tff_adaptive.predict(folder, {"text": ["It was GREAT fine", "it was poor awful bad"]})
    assert found["prediction"].tolist() == ["0", "1"]


def test_adapters_train_on_from_a_head(run, reviews, tiny_encoders, tmp_path):
    result, flags = run
    more = {"model": f"hf:{tiny_encoders}/bert", "initial_model": flags["output_dir"]}
    adapted = tff_adaptive.train(
        **reviews, **more, lora_rank=2, rounds=2, epsilon=8, output_dir=tmp_path
    )
    *adapters, kernel, _ = adapted.model.trainable_weights
    assert [(*w.shape, np.all(w)) for w in adapters] == [(2, 16, True)] * 2
    assert np.corrcoef(np.ravel(kernel), np.ravel(result.model.trainable_weights[0]))[0, 1] > 0.5
    assert silo_layers.slow_layer(adapted.model) is None


def test_a_head_starts_at_the_names_of_its_classes(tiny_encoders):
    encoder, names = hub.Encoder.find(f"hf:{tiny_encoders}/bert"), ("very_good", "bad", "a film")
    schema = Schema(form="text", shape=(8,), classes=names, tokenizer=encoder.tokenizer(8))
    wired = starting_model(ModelSettings(model=encoder.spec), schema, None).wired
    x, _ = hub.tokenized(schema.tokenizer, ["a film", "very good", "bad"], 8)
    assert wired(np.float32(x)).numpy().argmax(1).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("config", "removed", "message"),
    [
        ({"model_type": "gpt2"}, "", "it is a gpt2 model"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "", "code of its own"),
        ({"num_hidden_layers": 2}, "", r"lack encoder\.layer\.1"),
        ({"num_attention_heads": 3}, "", "do not fit its configuration"),
        ({"hidden_act": "mish"}, "", "activation is mish"),
        ({}, "model.safetensors", r"no model\.safetensors"),
        ({}, "vocab.txt", r"no tokenizer\.json"),
        ({}, "config.json", r"no config\.json"),
    ],
)
def test_an_encoder_that_cannot_work_is_refused(tiny_encoders, tmp_path, config, removed, message):
    folder = shutil.copytree(tiny_encoders / "bert", tmp_path / "odd")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    (folder / (removed or "nothing")).unlink(missing_ok=True)
    with pytest.raises(UserError, match=f"odd cannot be used: .*{message}"):
        tokenizer = hub.Encoder.find(f"hf:{folder}").tokenizer(8)
        schema = Schema(form="text", shape=(8,), classes=("0", "1"), tokenizer=tokenizer)
        starting_model(ModelSettings(model=f"hf:{folder}"), schema, None)


def test_flags_that_do_not_fit_the_encoder_are_refused(tiny_encoders):
    bert, resnet = (f"hf:{tiny_encoders}/{name}" for name in ("bert", "resnet"))
    for flags, message in [
        ({"model": bert, "task": "next_token"}, "not for next_token"),
        ({"model": bert, "vocabulary": "words.txt"}, "its own tokenizer"),
        ({"model": "ngram", "vocabulary": bert}, "only with that --model"),
        ({"model": "hf:./nowhere"}, "there is no folder"),
    ]:
        with pytest.raises(UserError, match=message):
            with_encoder(flags, None)
    with pytest.raises(UserError, match="for images, and this data is read as a table"):
        starting_model(ModelSettings(model=resnet), Schema(shape=(3,), classes=("a", "b")), None)
    with pytest.raises(UserError, match="needs --model=hf:NAME"):
        ModelSettings(lora_rank=2)


def test_silos_learn_a_regression_in_its_own_units(reviews, tiny_encoders, tmp_path):
    text = Path(reviews["data"]).read_text().replace(",0\n", ",900\n").replace(",1\n", ",500\n")
    (file := tmp_path / "scores.csv").write_text(re.sub(r"c\d?(\d),", r"c\1,", text[:-1] + "700"))
    flags = {"task": "regression", "privacy_unit": "example", "noise_at": "server", "rounds": 60}
    flags |= {"epsilon": 20, "train_alone": False, "verbose": False, "output_dir": tmp_path / "run"}
    result = tff_adaptive.train(data=file, model=f"hf:{tiny_encoders}/bert", **flags)
    assert result.summary["test_r2"] > 0.5
