"""The next-token task and the models for text, against hand arithmetic."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.models import loading
from tff_adaptive.models import text as models
from tff_adaptive.tasks.next_token import NextToken
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tokens import BEGIN, CHARACTERS, END, MARKS, PAD, UNKNOWN

layers = tf.keras.layers
TOKENS = (*MARKS, "a", "b")
A, B = 4, 5
TASK = NextToken(TOKENS, vocabulary=TOKENS)


def test_only_real_tokens_are_scored_and_an_unknown_one_is_a_miss():
    y = np.array([[A, B, UNKNOWN, END, PAD], [A, END, PAD, PAD, PAD]], np.int32)
    predicted = y.copy()
    predicted[1, 0] = END
    # The predicted token has probability 1/2, and each of the other five 1/10.
    logits = np.log(np.where(np.eye(6)[predicted], 5, 1)).astype(np.float32) + 100
    assert TASK.metrics(y, TASK.summarize(y, logits)) == pytest.approx(
        {
            "accuracy": 2 / 4,
            "baseline_accuracy": 2 / 4,
            "perplexity": (2 * 2 * 2 * 10) ** (1 / 4),
            "baseline_perplexity": (2 * 2 * 4 * 4) ** (1 / 4),
            "unknown_rate": 1 / 4,
        },
        rel=1e-4,
    )
    assert TASK.correct(*TASK.rows(y, logits)).numpy().tolist() == [True, True, False, False]
    for name in (None, "sparse_categorical_crossentropy"):
        loss = loss_for(TASK, name, (5,))(tf.constant(y), tf.constant(logits))
        assert float(loss) == pytest.approx(np.log(2**5 * 10) / 6, rel=1e-4)


def test_generation_follows_the_model_past_its_window_and_stops_at_the_end():
    def samples(following):
        table = np.zeros((6, 6), np.float32)
        table[list(following), list(following.values())] = 50
        table[:, [PAD, UNKNOWN, BEGIN]] = 99
        return TASK.generate(lambda x: np.asarray(table)[np.int32(x)], (3,))["samples"]

    assert samples({BEGIN: B, B: A, A: END, END: A}) == ["b a"] * 4
    assert samples({BEGIN: A, A: B, B: A}) == [" ".join("ab" * 15)] * 4


def test_a_bucket_follows_from_its_n_gram_alone_and_collisions_are_those_of_chance():
    tokens = layers.Input((60,))
    model = tf.keras.Model(tokens, models._hashes(tokens, 100, (512, 4096)))
    x = np.random.default_rng(0).integers(4, 16, (200, 60))
    for n, size in [(2, 512), (3, 4096)]:
        grams = np.lib.stride_tricks.sliding_window_view(x, n, 1).reshape(-1, n)
        buckets = model(x)[n - 1].numpy()[:, n - 1 :].ravel()
        distinct = len(np.unique(grams, axis=0))
        assert len(np.unique(np.c_[grams, buckets], axis=0)) == distinct
        assert 0 <= buckets.min() <= buckets.max() < size
        assert len(np.unique(buckets)) > 0.85 * size * (1 - np.exp(-distinct / size))


def test_padding_adds_nothing_to_a_classified_text():
    model = models.ngram((6,), 3, CHARACTERS, per_token=False)
    for weight in model.trainable_weights[:-2]:
        weight.assign(np.random.default_rng(0).normal(size=weight.shape))
    empty, short = model(np.array([[PAD] * 6, [40, 41] + [PAD] * 4])).numpy()
    assert not empty.any() and short.all()


@pytest.mark.parametrize("padding", ["causal", "same"])
def test_a_model_that_reads_ahead_is_refused(padding):
    def builder(input_shape, num_classes, vocabulary_size):
        stack = [layers.Embedding(vocabulary_size, 4), layers.Conv1D(8, 3, padding=padding)]
        return tf.keras.Sequential([layers.Input(input_shape), *stack, layers.Dense(num_classes)])

    if padding == "causal":
        assert loading.build(builder, "own", TASK, (8,), ()).keras.output_shape == (None, 8, 6)
    else:
        with pytest.raises(UserError, match="looks at later tokens"):
            loading.build(builder, "own", TASK, (8,), ())


def test_the_lstm_has_the_weights_of_tffs_own():
    from tensorflow_federated.python.simulation.baselines.shakespeare import char_prediction_models

    theirs = char_prediction_models.create_recurrent_model(100, 4)
    ours = models.lstm((4,), 100, CHARACTERS, per_token=True)
    ours.set_weights(theirs.get_weights())
    x = np.random.default_rng(0).integers(1, 100, (1, 4))
    np.testing.assert_allclose(ours(x), theirs(x), atol=1e-5)
