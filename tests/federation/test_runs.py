"""Whole runs, over a network in memory."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive.errors import UserError
from tff_adaptive.federation import messages
from tff_adaptive.federation.masking import Attempt
from tff_adaptive.federation.messages import Message
from tff_adaptive.runtime.halves import Halves
from tff_adaptive.store import layout
from tff_adaptive.tokens import MARKS

OWN = {"epsilon": 3.0, "steps_per_round": 2}
SHARED = {"epsilon": 3.0, "noise_at": "distributed", "secure_aggregation": True}
SHARED |= {"max_dropout_fraction": 0.25, "batch_size": 30, "feature_scaling": "none"}


def log(result):
    lines = (result.output_dir / "metrics.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def assert_each_spent_the_runs_epsilon(federation, result, names="abcd"):
    silos = {silo["name"]: silo["epsilon"] for silo in result.summary["silos"]}
    for name in names:
        account = federation.account(name)
        assert len(account.runs) == 1
        # The ledger counts at the order that suits its budget, which is 3, and not the run.
        assert silos[name] - 1e-3 <= account.spent <= (3 + silos[name]) / 2


def test_without_noise_the_weights_are_the_simulations(federation):
    """Every unit is in every step, so no key matters but that of the first weights."""
    flags = dict(noise_multiplier=0, batch_size=0, steps_per_round=2, seed=1, algorithm="scaffold")
    federation.start(accept="no_noise", budget=None)
    real = federation.train(**flags)
    data, path = str(federation.folder / "all.csv"), federation.folder / "simulated"
    simulated = tff_adaptive.train(**federation.flags(**flags), data=data, output_dir=path)
    for ours, theirs in zip(real.model.get_weights(), simulated.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)
    own = [json.loads(f.read_text()) for f in federation.folder.glob("kits/*/runs/*/scores.json")]
    mean = np.average([s["test_accuracy"] for s in own], weights=[s["test_examples"] for s in own])
    assert len(own) == 4 and mean == pytest.approx(simulated.summary["test_accuracy"])
    assert federation.account("a").spent == np.inf


def test_each_site_loads_the_encoder_and_keeps_its_own_model(federation, tiny_encoders):
    folder = federation.folder
    words = ["good", "bad"]
    for number, name in enumerate("abcd"):  # Half of the sites mean the opposite by a word.
        splits = ["train"] * 20 + ["test"] * 4
        rows = [f"{s},it was {words[i % 2]},{(i + number) % 2}" for i, s in enumerate(splits)]
        (folder / f"{name}.csv").write_text("\n".join(["split,text,label", *rows]))
    schema = {"form": "text", "shape": [8], "classes": ["0", "1"], "label_columns": ["label"]}
    schema |= {"text_column": "text", "vocabulary": [*MARKS, "a"]}
    (folder / "schema.json").write_text(json.dumps(schema))
    own = shutil.copytree(tiny_encoders / "bert", folder / "copy")
    federation.start(
        accept="no_noise", budget=None, allow=[f"hf:{own}"], schema=folder / "schema.json"
    )
    flags = dict(algorithm="mrmtl", algorithm_args=["strength=0.01"], noise_multiplier=0)
    federation.train(model=f"hf:{tiny_encoders / 'bert'}", sequence_length=8, **flags)

    sent = [payload for by, _, payload in federation.network.sent if "admin" in by and payload]
    assert (
        max(len(Message.decode(each, messages.REQUESTS).body) for each in sent) == 4 * 34 + 16
    )  # The head, and a public key.
    assert not any(str(tiny_encoders).encode() in each for each in sent)
    assert not (folder / "run" / layout.PERSONAL).exists()
    for name in "abcd":
        (kept,) = folder.glob(f"kits/{name}/runs/*")
        assert json.loads((kept / "scores.json").read_text())["test_accuracy"] == 1
        assert np.load(kept / layout.PERSONAL)["client_ids"].tolist() == [name]


def test_own_noise_outlives_every_fault_and_nothing_else_leaves_a_site(federation):
    file = federation.folder / "a.csv"
    file.write_text(
        f"{file.read_text()}\na,train,PLANTED,31415.926,PLANTED,yes\na,test,1,1,x,PLANTED"
    )
    federation.start()
    network, lost = federation.network, []

    def killed_while_scaling(name, message):
        if name == "b" and len(federation.replies("b")) == 5 and not lost:
            lost.append(message.body)
            return message._replace(body=message.body[:-1])
        return message

    network.tamper = killed_while_scaling
    with pytest.raises(UserError, match=r"site b was refused: it has \d+ bytes"):
        federation.train(**OWN, rounds=5)

    def lose_an_answer(name, message):
        if name == "a" and message.body and len(lost) == 1:
            lost.append(message.body)
            network.set_cut("a", True)
            network.set_cut("a", False)
            return None
        if name == "d" and message.body and network.now == 0:  # Its connection shows nothing.
            network.now += 61
            return None
        return message

    def faults(line):
        if line["round"] == 1:
            network.tamper = lose_an_answer
        if line["round"] == 2:
            federation.stop(["b", "server"])
            federation.start_server()
            federation.start("b")
        if line["round"] == 3:
            network.tamper = lambda name, m: m._replace(body=b"") if name == "c" else m

    with pytest.raises(UserError, match="site c was refused"):
        federation.train(resume=True, callback=faults)
    network.tamper = lambda name, message: message
    result = federation.train(resume=True)

    assert [(line["round"], line["clients"]) for line in log(result)] == [
        (i, 4) for i in range(1, 6)
    ]
    assert 2.99 < result.summary["epsilon"] <= 3 and result.summary["safe_to_share"]
    assert_each_spent_the_runs_epsilon(federation, result)
    for name, body in zip("ba", lost, strict=True):
        assert [reply.body for reply in federation.replies(name)].count(body) == 2
    size = len(lost[1])
    for name in "abcd":
        assert len({r.body for r in federation.replies(name) if len(r.body) == size}) == 5

    stated = (result.output_dir / "flags.txt").read_text()
    assert "--federation=" in stated and "--data=" not in stated

    # The server holds only what is noised.
    assert {"private_test_accuracy", "private_test_accuracy_stddev"} <= result.summary.keys()
    exact = [
        name for name in (*result.summary, *log(result)[0]) if name.startswith(("test", "train"))
    ]
    assert not exact and not {"update_norm", "clipped_fraction"} & log(result)[0].keys()
    kinds = {type(reply.content).__name__ for reply in federation.replies("a")}
    assert kinds == {"Described", "Done", "Noised"}
    planted = [b"PLANTED", b"31415", *(t(31415.926).tobytes() for t in (np.float32, np.float64))]
    handed = [
        repr(headers).encode() + payload for by, headers, payload in network.sent if by == "a"
    ]
    stored = [path.read_bytes() for path in result.output_dir.rglob("*") if path.is_file()]
    assert not any(
        value in content for value in planted[:1] + planted[2:] for content in handed + stored
    )
    assert {key for by, headers, _ in network.sent if by == "a" for key in headers} == {
        "to",
        "token",
        "trains",
    }
    weights = result.model.count_params()
    assert size == 8 + 4 * weights
    at_site = tf.keras.models.load_model(next(federation.folder.glob("kits/a/runs/*/model.keras")))
    np.testing.assert_array_equal(at_site.get_weights()[0], result.model.get_weights()[0])

    # The budget is spent, also after a restart.
    federation.stop("abcd")
    federation.start()
    with pytest.raises(UserError, match="its budget cannot pay"):
        federation.train("second", **OWN, rounds=5)
    assert_each_spent_the_runs_epsilon(federation, result)


def test_shared_noise_drops_a_site_and_takes_it_back(federation, monkeypatch):
    unmasked, totals, mask, server = {}, [], Attempt.mask, Halves.server

    def masking(attempt, vectors):
        unmasked[attempt.group.round, attempt.group.kit.name] = vectors[0].astype(np.int64)
        return mask(attempt, vectors)

    def summing(halves, state, total):
        totals.append((total.secret[0], halves.moduli[0]))
        return server(halves, state, total)

    monkeypatch.setattr(Attempt, "mask", masking)
    monkeypatch.setattr(Halves, "server", summing)
    federation.start("abc", accept="shared_noise")
    federation.start("d")
    with pytest.raises(UserError, match="site d refused: it does not accept"):
        federation.train(**SHARED, rounds=5)
    assert not any(federation.account(name).runs for name in "abcd")
    federation.stop("d")
    federation.start("d", accept="shared_noise")
    network = federation.network

    def spoiling(site, kind):
        return lambda name, m: (
            m._replace(content=messages.Done()) if (name, type(m.content)) == (site, kind) else m
        )

    def faults(line):
        network.tamper = {
            1: spoiling("d", messages.Noised),
            2: spoiling("a", messages.Shares),
            3: lambda name, m: (
                Message(m.number, messages.Done()) if type(m.content) is messages.Shares else m
            ),
        }[line["round"]]

    with pytest.raises(UserError, match="Round 4 cannot go on"):
        federation.train(**SHARED, rounds=5, deadline_seconds=600, callback=faults)
    network.tamper = lambda name, message: message

    def cut_off(line):
        network.set_cut("b", line["round"] == 4)

    result = federation.train(resume=True, deadline_seconds=1.0, callback=cut_off)
    assert [line["clients"] for line in log(result)] == [4, 3, 4, 4, 3]
    assert_each_spent_the_runs_epsilon(federation, result, "acd")
    assert federation.account("b").spent < federation.account("d").spent
    for number, names in enumerate(["abcd", "abc", "abcd", "abcd", "acd"], 1):
        total, modulus = totals[number - 1]
        assert (sum(unmasked[number, name] for name in names) % modulus == total).all()
    handed = b"".join(payload for _, _, payload in network.sent)
    assert not any(vector.astype("<u4").tobytes() in handed for vector in unmasked.values())
    kinds = {type(reply.content).__name__ for reply in federation.replies("c")}
    assert kinds == {"Described", "Done", "Noised", "Advert", "Envelopes", "Confirmed", "Shares"}
