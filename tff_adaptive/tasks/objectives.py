"""Hands each loss and metric its labels and predictions in the form that it expects.

Keras's differ: class numbers or one-hot labels, logits or probabilities, one column or all. Any
other function or metric gets the task's own labels, and logits.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_adaptive import user_code
from tff_adaptive.errors import UserError
from tff_adaptive.tasks.task import Task

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Form = Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
_OF_ONE_CLASS = ("binary", "auc", "precision", "recall", "true", "false", "sensitiv", "specific")
_OF_CLASS_NUMBERS = ("accuracy", "iou", "meaniou")
_OF_CLASSES = ("crossentropy", "accuracy", "hinge", "iou", "f1", "fbeta")
_OF_RATIOS = ("percentage", "logarithmic", "poisson", "kl")
_TINY = 1e-7
# Keras's names for the accuracy, which a task with classes reports unasked.
ACCURACY = ("accuracy", "acc")


@dataclasses.dataclass(frozen=True)
class Metric:
    """A Keras metric, with what converts a batch for it. One with a value for each class is
    reported as their mean."""

    keras: tf.keras.metrics.Metric
    form: Form

    def update(self, y: tf.Tensor, outputs: tf.Tensor) -> None:
        self.keras.update_state(*self.form(y, outputs))

    def result(self) -> float:
        return float(tf.reduce_mean(self.keras.result()))


def loss_for(task: Task, given: Any, input_shape: tuple[int, ...]) -> Loss:
    """Returns a batch's mean loss. `given` is None, a Keras name, a spec, a loss or a function."""
    function = task.loss if given is None else _resolved("loss", given, tf.keras.losses)
    form = _form(task, function) if task.link else _form_of_values(task, function, is_loss=True)

    def loss(y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        rows, outputs = task.rows(y, outputs)
        mean = tf.reduce_mean(function(*form(rows, outputs)))
        # A batch may have no row that counts, if `rows` leaves some out.
        return mean if rows is y else tf.where(tf.size(rows) > 0, mean, 0.0)

    if given is not None:
        y, outputs = _made_up_batch(task, input_shape)
        failure = f"The loss {_name(function)} does not fit --task={task.name}"
        with user_code.blaming(failure), tf.GradientTape() as tape:
            tape.watch(outputs)
            value = loss(y, outputs)
        if tape.gradient(value, outputs) is None:
            raise UserError(f"{failure}: it has no gradient. Give it as one of --metrics.")
    return loss


def metric_for(task: Task, given: Any, input_shape: tuple[int, ...]) -> Metric:
    """Returns a metric that has been tried on a made-up batch."""
    if given in ("crossentropy", "ce"):  # Keras too picks the kind that fits the labels.
        given = f"{'binary' if task.link == 'sigmoid' else 'sparse_categorical'}_crossentropy"
    found = _resolved("metrics", given, tf.keras.metrics)
    form = _form(task, found) if task.link else _form_of_values(task, found, is_loss=False)
    if not isinstance(found, tf.keras.metrics.Metric):
        found = tf.keras.metrics.MeanMetricWrapper(found, getattr(found, "name", _name(found)))
    metric = Metric(found, lambda y, outputs: form(*task.rows(y, outputs)))
    with user_code.blaming(f"The metric {found.name} does not fit --task={task.name}"):
        metric.update(*_made_up_batch(task, input_shape))
        metric.result()
        found.reset_state()
    return metric


def _resolved(flag: str, given: Any, module: Any) -> Any:
    if isinstance(given, str) and user_code.names_a_function(given):
        spec, given = given, user_code.find_function(flag, given)
        if inspect.isclass(given) or not inspect.signature(given).parameters:
            with user_code.blaming(f"--{flag}={spec} could not be built"):
                given = given()
    elif isinstance(given, str):
        # A function and a class may differ only in spelling, and then compute the same.
        known = {_plain(name): getattr(module, name) for name in sorted(dir(module))}
        name, given = given, known.get(_plain(given))
        if given is None:
            with contextlib.suppress(ValueError):
                given = tf.keras.losses.get(name)  # It also knows short names, such as bce.
        if not callable(given) or name in ("get", "serialize", "deserialize"):
            raise UserError(
                f"--{flag}={name} is not in {module.__name__.replace('keras.api._v2.', '')}. Give "
                "one of its names, or file.py:function."
            )
        with user_code.blaming(f"--{flag}={name} needs arguments. Build it in a file.py:function"):
            make: Any = given
            given = make(name=_snake_case(make.__name__)) if inspect.isclass(given) else given
    if not callable(given):
        raise UserError(f"{flag} takes Keras names, Keras objects or functions, not {given!r}.")
    return given


def _form_of_values(task: Task, objective: Any, is_loss: bool) -> Form:
    """Metrics are in the labels' units. So are losses of ratios, which an offset would spoil."""
    kind = _keras_kind(objective) or ""
    if kind.startswith(_OF_ONE_CLASS) or any(word in kind for word in _OF_CLASSES):
        raise UserError(
            f"{_name(objective)} is for classes, which --task={task.name} does not have."
        )
    if is_loss and not any(word in kind for word in _OF_RATIOS):
        return lambda y, outputs: (task.as_outputs(y), outputs)
    return lambda y, outputs: (y, task.as_labels(outputs))


def _form(task: Task, objective: Any) -> Form:
    kind = _keras_kind(objective)
    if kind is None:
        return lambda y, outputs: (y, outputs)
    try:
        options = objective.get_config()
    except (AttributeError, NotImplementedError):
        options = {}
    takes_logits = options.get("from_logits") or "hinge" in kind
    if task.link == "sigmoid":
        if "categorical" in kind:
            raise UserError(
                f"{_name(objective)} expects one class for each example, which --task={task.name} "
                "does not have. Use its binary version."
            )
        return lambda y, z: (tf.cast(y, tf.float32), z if takes_logits else tf.sigmoid(z))

    classes = len(task.names)
    each_alone = kind.startswith(_OF_ONE_CLASS) or kind in ("hinge", "squaredhinge")
    if kind.endswith("score"):  # F1 takes the likeliest class, unless it has a threshold.
        each_alone = options.get("threshold") is not None
    picks_classes = any(options.get(name) for name in ("class_id", "top_k", "multi_label"))
    picks_classes |= options.get("class_id") == 0

    def form(y: tf.Tensor, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if kind in _OF_CLASS_NUMBERS:
            sparse = options.get("sparse_y_pred", True)
            return y, tf.argmax(logits, -1, tf.int32) if sparse else logits
        if each_alone and classes == 2 and not picks_classes:
            log_odds = logits[:, 1:] - logits[:, :1]
            return tf.cast(y, tf.float32)[:, None], (
                log_odds if takes_logits else tf.sigmoid(log_odds)
            )
        labels = y if kind.startswith("sparse") else tf.one_hot(y, classes)
        if not takes_logits:
            return labels, tf.keras.activations.softmax(logits)
        return labels, log_odds_of(tf.nn.softmax(logits)) if each_alone else logits

    return form


def log_odds_of(probabilities: tf.Tensor) -> tf.Tensor:
    """The inverse of the sigmoid, kept finite."""
    bounded = tf.clip_by_value(probabilities, _TINY, 1 - _TINY)
    return tf.math.log(bounded) - tf.math.log1p(-bounded)


def _keras_kind(objective: Any) -> str | None:
    """Returns the name of the stock loss or metric that this is, or None for a user's own."""
    if type(objective) is tf.keras.metrics.MeanMetricWrapper:
        return None
    owners = [objective] if inspect.isfunction(objective) else type(objective).__mro__
    stock = [_plain(each.__name__) for each in owners if each.__module__.startswith("keras.")]
    general = ("loss", "metric", "mean", "sum", "meanmetricwrapper", "lossfunctionwrapper")
    return stock[0] if stock and stock[0] not in general else None


def _made_up_batch(task: Task, input_shape: tuple[int, ...]) -> tuple[tf.Tensor, tf.Tensor]:
    spec, shape = task.label_spec(input_shape), (3, *task.output_shape(input_shape))
    last = len(task.names) - 1 if task.link == "softmax" else 1
    y = tf.cast(tf.fill((3, *spec.shape[1:]), last), spec.dtype)
    return y, tf.random.stateless_normal(shape, [0, 0])


def _name(objective: Any) -> str:
    return getattr(objective, "__name__", type(objective).__name__)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _snake_case(name: str) -> str:
    pairs = zip(" " + name, name, strict=False)
    return "".join(
        "_" * (b.isupper() and (a.islower() or a.isdigit())) + b for a, b in pairs
    ).lower()
