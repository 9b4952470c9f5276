"""`--model=hf:NAME`: a frozen encoder, its adapters, and a new linear head."""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_adaptive import hub
from tff_adaptive.errors import UserError
from tff_adaptive.models.pretrained import images, text
from tff_adaptive.models.pretrained.weights import Weights, frozen
from tff_adaptive.models.settings import NORM_OF_ENCODINGS

layers = tf.keras.layers
# The first logits are this many times the cosine between a text and a class's name.
_NAMES_GAIN = 8
# The mean of so many names says half of what the texts' own mean would.
_FEW_NAMES = 10
_CENTRING = "centring"


def pretrained(
    input_shape: tuple[int, ...], num_classes: int, encoder: hub.Encoder, lora_rank: int = 0
) -> tf.keras.Model:
    """The head's inputs have one norm, so the same rates and clip norm suit every encoder."""
    inputs, family = layers.Input(input_shape), text if encoder.reads_text else images
    try:
        features = family.encoded(Weights(encoder), inputs, lora_rank)
    except UserError:
        raise
    except (ValueError, TypeError, KeyError, IndexError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        raise encoder.refusal(f"its weights do not fit its configuration ({reason})") from error
    if encoder.reads_text:
        size = features.shape[1]
        centring = layers.Dense(size, name=_CENTRING, **frozen(np.eye(size), np.zeros(size)))
        features = layers.UnitNormalization()(centring(features))
    head = layers.Dense(num_classes, kernel_initializer="zeros", name="output")
    model = tf.keras.Model(inputs, head(layers.Rescaling(NORM_OF_ENCODINGS)(features)))
    text.skip_padding(model)
    return model


def start_from_names(model: tf.keras.Model, names: Sequence[str], tokenizer: str) -> None:
    """Starts a text classifier at the likeness of a text to each class's name, if they have any.

    Features lose what the names have in common, which would use up a part of the clip norm. The
    names are in the schema already, so this costs no privacy.
    """
    phrases = [re.sub(r"[_\s]+", " ", name) for name in names]
    if not all(re.search(r"[^\W\d]{2}", phrase) for phrase in phrases):
        return
    centring = model.get_layer(_CENTRING)
    tokens = hub.tokenized(tokenizer, phrases, model.input_shape[1])[0]
    encode = tf.keras.Model(model.input, centring.input)
    encoded = np.concatenate([encode(tokens[i : i + 256]) for i in range(0, len(names), 256)])
    centre = encoded.sum(0) / (len(names) + _FEW_NAMES)
    encoded = (encoded - centre) / np.linalg.norm(encoded - centre, axis=1, keepdims=True)
    kernel = _NAMES_GAIN / NORM_OF_ENCODINGS * (encoded - encoded.mean(0)).T
    # The last bits vary between processors.
    centring.bias.assign(-centre.round(4))
    model.layers[-1].kernel.assign(kernel.round(4))


def copy_trained(source: tf.keras.Model, target: tf.keras.Model, new_head: bool) -> None:
    """Copies the adapters, if `source` has any, and the head unless it is new."""
    old, new = source.trainable_weights, target.trainable_weights
    if old[:-2] and [w.shape for w in old[:-2]] != [w.shape for w in new[:-2]]:
        raise UserError(f"--initial_model has adapters, so give --lora_rank={old[0].shape[0]}.")
    pairs = [*zip(old[:-2], new, strict=False), *zip(old[-2:], new[-2:], strict=True)]
    for value, variable in pairs[:-2] if new_head else pairs:
        variable.assign(value)


def has_encoder(model: tf.keras.Model) -> bool:
    """Whether `pretrained` made the model, whose frozen weights every party then loads itself."""
    return any(layer.name in (text.NAME, images.NAME) for layer in model.layers)
