"""Whole runs on text: private, compressed, interrupted, resumed and evaluated."""

import json

import numpy as np
import pytest

from tff_adaptive import Algorithm, Population, predict, train
from tff_adaptive.cli import evaluate

WORDS = ["one", "two", "three", "four", "five"]


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    """A run on texts that count up to five. All but a text's first word can be predicted."""
    folder, rng = tmp_path_factory.mktemp("text"), np.random.default_rng(0)
    lines = [f"u{i % 50},{' '.join(WORDS[rng.integers(2) :])}" for i in range(300)]
    (folder / "data.csv").write_text("\n".join(["user,text", *lines]))
    (folder / "words.txt").write_text("\n".join(WORDS))
    flags = {"data": folder / "data.csv", "task": "next_token", "sequence_length": 6, "rounds": 4}
    flags |= {"algorithm": "fedavg", "max_client_examples": 3, "compression_bits": 8, "seed": 1}
    flags |= {"noise_multiplier": 0.1, "output_dir": folder / "run", "verbose": False}

    def interrupt(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(**flags, vocabulary=folder / "words.txt", callback=interrupt)
    (folder / "words.txt").unlink()
    (folder / "moved.txt").write_text("\n".join(WORDS[::-1]))  # The run's schema has its own.
    result = train(output_dir=folder / "run", resume=True, vocabulary=folder / "moved.txt")
    (folder / "moved.txt").unlink()
    return result


def test_next_words_are_learned(counting):
    summary = counting.summary
    assert summary["rounds"] == 4 and summary["test_baseline_accuracy"] < 0.25
    assert 0.75 < summary["test_accuracy"] < 1
    assert summary["test_perplexity"] < summary["test_baseline_perplexity"]


def test_evaluation_needs_only_the_models_own_vocabulary(counting, tmp_path, capsys):
    (tmp_path / "new.jsonl").write_text('{"user": 1, "said": "six"}\n' * 2)
    evaluate._evaluate([f"--run_dir={counting.output_dir}"])
    report = json.loads((counting.output_dir / "evaluation" / "evaluation.json").read_text())
    assert report["accuracy"] == counting.summary["test_accuracy"]
    assert set(" ".join(report["samples"]).split()) <= set(WORDS) and any(report["samples"])
    assert repr(report["samples"][0]) in capsys.readouterr().out
    assert (counting.output_dir / "evaluation" / "tokens.png").stat().st_size

    other = [f"--data={tmp_path / 'new.jsonl'}", f"--output_dir={tmp_path}"]
    evaluate._evaluate([f"--run_dir={counting.output_dir}", *other])
    report = json.loads((tmp_path / "evaluation.json").read_text())
    assert (report["tokens"], report["accuracy"], report["unknown_rate"]) == (2, 0, 1)


def test_each_prompt_gets_its_next_word(counting, tmp_path):
    prompts = ["One two", "", "five " * 9 + "one two three", "three four five"]
    (tmp_path / "a.txt").write_text("\n".join(prompts) + "\n")
    found = predict(counting.output_dir, tmp_path / "a.txt")
    assert found["prediction"][[0, 2, 3]].tolist() == ["three", "four", "<eos>"]
    assert {found["prediction"][1], found["prediction_2"][1]} == {"one", "two"}
    logits = counting.model(np.array([[2, 4, 5, 0, 0, 0]]))[0, 2].numpy()
    assert found["probability"][0] == pytest.approx(np.exp(logits[6]) / np.exp(logits).sum(), 1e-4)


def test_a_warm_start_needs_the_same_vocabulary(counting, tmp_path):
    data = counting.output_dir.parent / "data.csv"
    flags = {"data": data, "task": "next_token", "sequence_length": 6, "output_dir": tmp_path}
    with pytest.raises(ValueError, match="do not have the same vocabulary"):
        train(**flags, initial_model=counting.output_dir)
    with pytest.raises(ValueError, match="--model=mlp is not for text"):
        train(**flags, model="mlp")


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    rng = np.random.default_rng(0)
    labels = rng.choice(["good", "bad"], 400)
    texts = [f"{rng.choice(['so', 'a very', 'it is'])} {label}!" for label in labels]
    data = Population.from_arrays(texts, labels, np.arange(400) % 40, sequence_length=16)
    flags = {"algorithm": "fedavg", "rounds": 3, "noise_multiplier": 0.1, "seed": 1}
    return train(data=data, **flags, output_dir=tmp_path_factory.mktemp("run"), verbose=False)


def test_texts_are_classified(moods):
    assert moods.summary["test_accuracy"] > 0.95 and moods.summary["test_auc"] > 0.99
    given = {"user": ["a", "b"], "said": ["very bad", "so good!"]}
    assert predict(moods.output_dir, given)["prediction"].tolist() == ["bad", "good"]


def test_an_algorithm_can_transform_an_embeddings_gradient(tmp_path):
    def halved(gradient, client):
        assert all(part.shape.is_fully_defined() for part in gradient)
        return [part / 2 for part in client.gradient_at(client.weights)]

    texts = Population.from_arrays(["to be"] * 20, None, np.arange(20) // 5, task="next_token")
    flags = {"data": texts, "rounds": 1, "noise_multiplier": 0, "seed": 1, "verbose": False}
    own = {"algorithm": Algorithm(gradient_transform=halved), "client_optimizer": "sgd"}
    ours = train(**flags, **own, client_learning_rate=0.2, output_dir=tmp_path / "own")
    plain = train(**flags, algorithm="fedavg", client_learning_rate=0.1, output_dir=tmp_path / "b")
    assert ours.summary["test_loss"] == pytest.approx(plain.summary["test_loss"], rel=1e-4)
