"""What the guarantee needs of a whole run, and no test of one part would miss."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive import Population, PrivacyPlan, train
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.runs import outputs, setup
from tff_adaptive.runs.api import loader, with_flags_of
from tff_adaptive.runs.trainer import Trainer
from tff_adaptive.store.record import read_record
from tff_adaptive.user_code import FROM_PYTHON, name_of

layers = tf.keras.layers
X = np.random.default_rng(0).normal(size=(1200, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)
NAMES = np.repeat([f"c{n:03}" for n in range(200)], 6)
RUN = {"rounds": 2, "clients_per_round": 10, "noise_multiplier": 2.0, "seed": 1}
RUN["schema"] = "public"


def linear(input_shape, num_classes):
    return tf.keras.Sequential([tf.keras.Input(input_shape), layers.Dense(num_classes)])


def people(x=X, names=NAMES, **settings):
    return Population.from_arrays(x, Y, names, **settings)


def prepared(population, model=linear, record=None, **flags):
    given = RUN | {"data": FROM_PYTHON, "model": name_of(model)} | flags
    given = given if record else with_flags_of(population, given)
    config, source = resolve(given, loader(load_source, population), record)
    return setup.set_up(config, source, setup.Code(model), record)


def exported(ready, path):
    """Writes the files of a finished run, without the training."""
    path.mkdir()
    outputs.write_beginning(path, ready)
    outputs.write_model(path, ready, ready.schedule.plan.rounds)
    return path


def test_one_seed_gives_other_keys_for_other_data_weights_devices_or_noise(tmp_path):
    changed = X.copy()
    changed[0, 0] += 1
    for name in "ab":
        linear((4,), 3).save(tmp_path / f"{name}.keras")
        (tmp_path / f"{name}.csv").write_text(
            "client_id,failure_chance\n" + "".join(f"{n},0.{ord(name)}\n" for n in NAMES[::6])
        )
    runs = [prepared(people()), prepared(people(changed)), prepared(people(), noise_multiplier=3.0)]
    runs += [prepared(people(), initial_model=tmp_path / f"{name}.keras") for name in "ab"]
    runs += [prepared(people(), devices=tmp_path / f"{name}.csv") for name in "ab"]
    assert len({run.record.scope for run in runs}) == len(runs)
    longer = runs[0].record.flags | {"rounds": 9, "model": linear}
    assert prepared(people(), **longer).record.scope == runs[0].record.scope


def test_a_client_changes_no_update_but_its_own(local_context):
    def normalising(input_shape, num_classes):
        stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5)]
        return tf.keras.Sequential([tf.keras.Input(input_shape), *stack, layers.Dense(num_classes)])

    flags = {"clients_per_round": 200, "clipping": "fixed", "clip_norm": 0.01, "batch_size": 2}
    ready = prepared(people(), normalising, server_optimizer="sgd", **flags)
    trainer, x = Trainer(ready), ready.population.train.x

    def weights():
        return trainer.round(trainer.start().state, 1).state.global_model_weights

    before = weights()
    x.flags.writeable = True
    x[:5] *= -1000
    after = weights()
    moved = [np.ravel(a - b) for a, b in zip(after.trainable, before.trainable, strict=True)]
    assert 0 < np.linalg.norm(np.concatenate(moved)) <= 2 * 0.01 / 200
    np.testing.assert_array_equal(after.non_trainable, before.non_trainable)


def test_a_round_asks_as_planned_with_new_keys_and_an_abandoned_one_is_noise(
    local_context, monkeypatch
):
    flags = {"devices": "simulated", "clients_per_round": 150, "quorum": 100}
    ready = prepared(people(), secure_aggregation=True, noise_at="distributed", **flags)
    assert ready.schedule.plan.sensitivity == 2
    trainer, calls = Trainer(ready), []
    start, run = trainer.start().state, trainer.process.next

    class Watched:
        def next(self, state, cohort):
            calls.append((state.aggregator, cohort.tickets))
            return run(state, dataclasses.replace(cohort, tickets=cohort.tickets[:2], dropped=0))

    trainer.process = Watched()
    asked = [len(trainer.round(start, number).outcome.asked) for number in (1, 2)]
    assert [{ticket.sampled for ticket in tickets} for _, tickets in calls] == [{n} for n in asked]
    keys = [state[name] for state, _ in calls for name in ("noise_key", "public_key")]
    for _, tickets in calls:
        keys += [k for t in tickets for k in (t.shuffle_key, t.model_key, t.aggregation_key)]
    assert len(np.unique(keys)) == 2 * len(keys) == 2 * (4 + 2 * 3 * 100)

    monkeypatch.setattr(PrivacyPlan, "minimum_survivors", property(lambda plan: 101))
    abandoned = trainer.round(start, 3)
    assert abandoned.metrics.abandoned and [t for _, t in calls[2:]] == [[]]
    assert np.all(
        abandoned.state.global_model_weights.trainable[0] != start.global_model_weights.trainable[0]
    )


def test_the_shared_files_hold_no_fingerprint_of_the_clients_names(tmp_path):
    shared = set()
    for last in "uvwxyz":
        names = np.where(NAMES == "c199", last, NAMES)
        ready = prepared(people(names=names), devices="simulated", deadline_seconds=20.0)
        plan, fleet = ready.schedule.plan, ready.schedule.fleet
        assert 0 <= fleet.report_chance - plan.report_chance < 0.01
        assert 0 <= plan.dropout_chance - fleet.dropout_chance < 0.01
        assert 0 <= plan.start_chance - fleet.start_chance < 0.01
        path = exported(ready, tmp_path / last)
        texts = [(path / name).read_text() for name in ("privacy.md", "flags.txt")]
        shared.add((*texts, str(read_record(path / "model.keras"))))
    assert len(shared) <= 3  # A mean can still cross from one hundredth to the next.


def test_an_extended_secure_run_stops_at_its_budget_however_many_rounds_are_asked():
    flags = {"devices": "simulated", "clients_per_round": 150, "secure_aggregation": True}
    flags |= {"noise_multiplier": None, "epsilon": 4.0}
    record = prepared(people(), **flags).record
    assert prepared(people(), record=record, rounds=1000, **flags).schedule.plan.rounds == 2


@pytest.mark.parametrize(
    "later",
    [{"num_clients": 40, "split_seed": 1}, {"num_clients": 200}, {"names": NAMES}],
    ids=["same names", "other names", "real clients"],
)
def test_no_epsilon_is_claimed_when_the_same_examples_are_divided_anew(tmp_path, later):
    first = exported(prepared(people(names=None, num_clients=40)), tmp_path / "first")
    divided = people(**{"names": None} | later)
    ready = prepared(divided, initial_model=first)
    assert outputs.total_epsilon(ready, 2) is None
    second = exported(ready, tmp_path / "second")
    assert "the final model has no guarantee" in (second / "privacy.md").read_text()
    (second / "checkpoints" / "clients.json").unlink()
    assert outputs.total_epsilon(prepared(divided, initial_model=second), 2) is None


def test_a_warm_start_composes_unless_told_that_the_people_are_others(tmp_path):
    first = exported(prepared(people(), seed=None), tmp_path / "first")
    respelled = people(np.r_[X[:-6], X[-6:] + 1], np.char.upper(NAMES))
    strangers = people(X + 1, np.char.add("x", NAMES))
    for population, clients, rounds in [
        (respelled, "same", 4),
        (strangers, "same", 4),
        (strangers, "other", 2),
    ]:
        ready = prepared(population, initial_model=first, initial_model_clients=clients)
        expected = ready.schedule.plan.epsilon_after(rounds)
        assert outputs.total_epsilon(ready, 2) == pytest.approx(expected, abs=2e-4)
    with pytest.raises(ValueError, match="trained on these very examples"):
        prepared(people(), initial_model=first, initial_model_clients="other")


def test_the_same_simulated_clients_compose(tmp_path):
    first = exported(prepared(people(names=None, num_clients=40)), tmp_path / "first")
    again = people(names=None, num_clients=40, validation_fraction=0.2)
    ready = prepared(again, initial_model=first)
    expected = ready.schedule.plan.epsilon_after(4)
    assert outputs.total_epsilon(ready, 2) == pytest.approx(expected, abs=2e-4)


def test_a_model_put_in_a_strangers_folder_is_still_composed(tmp_path):
    ours = exported(prepared(people()), tmp_path / "ours")
    theirs = exported(prepared(people(X + 1, np.char.add("x", NAMES))), tmp_path / "theirs")
    ready = prepared(people(), initial_model=shutil.copy(ours / "model.keras", theirs / "a.keras"))
    assert outputs.total_epsilon(ready, 2) > ready.schedule.plan.epsilon_after(2)


def test_a_start_of_unknown_history_is_remembered_by_later_runs(tmp_path):
    start = tmp_path / "found.keras"
    linear((4,), 3).save(start)
    for name in ("first", "second", "third"):
        start = exported(prepared(people(), initial_model=start), tmp_path / name)
        text = (start / "privacy.md").read_text()
        assert "made without these clients' data" in text and "`privacy.md` | yes" not in text


def test_evaluation_leaves_no_statistics_in_the_exported_model(tmp_path):
    def always_training(input_shape, num_classes):
        inputs = tf.keras.Input(input_shape)
        normalised = layers.BatchNormalization()(inputs, training=True)
        return tf.keras.Model(inputs, layers.Dense(num_classes)(normalised))

    result = train(**RUN, data=people(), model=always_training, output_dir=tmp_path, verbose=False)
    built = prepared(people(), always_training).model
    for model in (result.model, tf.keras.models.load_model(tmp_path / "model.keras")):
        np.testing.assert_array_equal(model.non_trainable_weights, built.non_trainable_weights)


def test_a_resume_refuses_another_initial_model(tmp_path):
    path = tmp_path / "start.keras"
    linear((4,), 3).save(path)
    record = prepared(people(), initial_model=path).record
    assert prepared(people(), record=record, initial_model=path).record == record
    linear((4,), 3).save(path)
    with pytest.raises(ValueError, match=r"--initial_model=.* has changed"):
        prepared(people(), record=record, initial_model=path)


def test_runs_that_differ_only_while_training_share_no_keys():
    def scope(*stack, **options):
        def build(shape, classes):
            return tf.keras.Sequential([*stack, layers.Dense(classes, **options)])

        return prepared(people(), build).record.scope

    limits = [None, *map(tf.keras.constraints.MaxNorm, (1, 2))]
    assert len({scope(kernel_constraint=limit) for limit in limits}) == 3
    jitter = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    assert scope(jitter) != scope(jitter)
    with pytest.raises(ValueError, match="with a fixed seed"):
        scope(layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1)))


def test_a_replay_from_other_starting_weights_is_refused(tmp_path):
    def starting_at(value):
        def build(shape, classes):
            model = linear(shape, classes)
            model.set_weights([np.full_like(weight, value) for weight in model.get_weights()])
            return model

        return build

    exported(prepared(people(), starting_at(0)), tmp_path / "run")
    with pytest.raises(ValueError, match="starts from other weights"):
        train(data=people(), model=starting_at(1), resume=True, output_dir=tmp_path / "run")


def test_a_model_is_called_safe_to_share_only_when_it_is(tmp_path):
    linear((4,), 3).save(found := tmp_path / "found.keras")
    other = {"initial_model_clients": "other"}
    for name, population, flags, remedy in [
        ("safe", people(), {}, None),
        ("seeded", people(), {"seed": 0}, "leave out --seed"),
        ("made up", people(names=None, num_clients=40), {}, "without --partition"),
        ("exact", people(), {"schema": "exact"}, "--schema"),
        ("no noise", people(), {"noise_multiplier": 0}, "give --epsilon"),
        ("from safe", people(), {"initial_model": tmp_path / "safe"}, None),
        ("from seeded", people(X + 1), {"initial_model": tmp_path / "seeded", **other}, "without"),
        ("twice removed", people(X + 1), {"initial_model": tmp_path / "from seeded"}, "without"),
        ("from unknown", people(), {"initial_model": found}, "--initial_model_clients=other"),
        ("from public", people(), {"initial_model": found, **other}, None),
    ]:
        path = exported(prepared(population, **{"seed": None} | flags), tmp_path / name)
        text = (path / "privacy.md").read_text()
        [line] = [line for line in text.splitlines() if "model is safe" in line or "exper" in line]
        assert bool(read_record(path).not_safe_because) == bool(remedy), name
        assert ("`privacy.md` | yes" in text) == (not remedy), name
        assert ("not safe to share" in line and remedy in line) if remedy else "not" not in line


def test_a_call_to_python_is_a_stated_condition():
    def build(shape, classes):
        doubled = layers.Lambda(
            lambda x: tf.ensure_shape(tf.numpy_function(lambda v: 2 * v, [x], x.dtype), x.shape)
        )
        return tf.keras.Sequential([layers.Input(shape), doubled, layers.Dense(classes)])

    for model in (build, linear):
        assert ("keeps nothing" in str(prepared(people(), model).notes)) == (model is build)
