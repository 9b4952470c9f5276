"""One site, against a server that the test plays."""

import itertools
import json

import numpy as np
import pytest

from tff_adaptive import hub
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.federation import code, messages, site_run
from tff_adaptive.federation.messages import Message, Reason, Refusal, Refused
from tff_adaptive.federation.outline import Members
from tff_adaptive.federation.settings import SiteSettings
from tff_adaptive.federation.site_data import SiteData

numbers = itertools.count(1)


def ask(site, request, body=b""):
    reply = site.answer(Message(next(numbers), request, body).encode())
    _, content, body = Message.decode(reply, messages.REPLIES)
    return content.reason if isinstance(content, Refused) else body or content


def describing(federation, unit="example", **changes):
    schema = json.loads((federation.folder / "schema.json").read_text()) | changes
    return messages.Describe(data_schema=schema, privacy_unit=unit)


def test_a_site_judges_every_request_itself(federation, monkeypatch, caplog):
    federation.start(budget=10.0)
    federation.train(epsilon=1.0, rounds=2, feature_scaling="none")
    federation.stop("abcd")
    sent = [payload for by, _, payload in federation.network.sent if "admin" in by and payload]
    recorded = {type(m.content): m for m in (Message.decode(p, messages.REQUESTS) for p in sent)}
    kinds = messages.Offer, messages.Begin, messages.Train, messages.Finish
    offer, begin, train, finish = (recorded[kind].content for kind in kinds)
    model, weights = recorded[messages.Train].body, recorded[messages.Finish].body
    answer, spent = federation.replies("a")[-2].body, federation.account("a").spent
    site = federation.site("a", budget=10.0, allow=["hf:some/model"])

    def offering(flags=(), plan=(), **changes):
        terms = offer.terms
        changes |= {"flags": terms.flags | dict(flags), "plan": terms.plan | dict(plan)}
        return messages.Offer(terms=terms.model_copy(update=changes), rounds=3)

    def beginning(offered):
        assert ask(site, offered) == messages.Done()
        return ask(site, begin.model_copy(update={"run": offered.terms.digest}))

    for reason, offered in [
        (Reason.BUDGET, offering(plan={"noise_multiplier": 0.1})),
        (Reason.BUDGET, offering(plan={"silo_noise_ratios": [1e-3, 1, 1, 1]})),
        (Reason.GUARANTEE, offering(plan={"noise_multiplier": 0})),
        (Reason.SETTINGS, offering(plan={"noise_at": "server", "steps_per_round": 1})),
        (Reason.SETTINGS, offering(flags={"initial_model": "/etc"})),
        (Reason.SETTINGS, offering(flags={"runtime": "ray"})),
        (Reason.PROTOCOL, offering(plan={"real_sites": False})),
        (Reason.PROTOCOL, offering(plan={"noise_multiplier": None, "epsilon": 1.0})),
        (Reason.SETTINGS, offering(data_schema=dict(form="array", shape=[2**24], classes=[*"ab"]))),
        (Reason.PROTOCOL, offering(units=offer.terms.units | {"stranger": 5})),
        (Reason.UNIT, offering(plan={"privacy_unit": "ward"})),
        (Reason.CODE, offering(flags={"model": "os:getcwd"})),
        (Reason.CODE, offering(flags={"metrics": ["os:getcwd"]})),
        (Reason.CODE, offering(flags={"loss": "huber"})),
        (Reason.PROTOCOL, offering(flags={"metrics": "auc,os:getcwd"})),
        (Reason.CODE, offering(flags={"model": "hf:some/model@/../../x.py:f"})),
        (Reason.CODE, offering(flags={"algorithm": f"hf:some/model@{'0' * 40}"})),
        (
            Reason.DATA,
            offering(
                units=offer.terms.units | {"a": 900},
                plan={"silo_units": [900, *offer.terms.plan["silo_units"][1:]]},
            ),
        ),
    ]:
        assert ask(site, offered) is reason
        assert ask(site, train, model) is Reason.NO_RUN
    # The plan that was priced is not the one that these flags build.
    assert beginning(offering(flags={"noise_multiplier": 0.1})) is Reason.SETTINGS

    with monkeypatch.context() as patch:  # No fault in its rows shows in the reply.
        patch.setattr(site_run, "count_the_unknown", lambda *_: {}["a cell"])
        assert beginning(offering(name="0" * 16)) == messages.Done()
    assert "will send noise alone" in caplog.text

    assert beginning(offering()) == messages.Done()
    at = {number: train.model_copy(update={"round": number}) for number in (1, 2, 3, 4)}
    other = bytes(len(model))
    assert ask(site, at[2], model) == answer
    assert ask(site, at[2], other) is Reason.ANSWERED
    assert ask(site, at[1], model) is Reason.ANSWERED
    assert ask(site, at[4], model) is Reason.NO_RUN
    assert ask(site, at[3], model[:-4]) is Reason.PROTOCOL
    assert ask(site, finish, bytes(len(weights))) is Reason.ANSWERED
    assert ask(site, messages.Estimate(run=train.run, totals=[])) is Reason.BUDGET
    assert ask(site, messages.Estimate(run=train.run, totals=[[1.0]])) is Reason.PROTOCOL
    assert ask(site, messages.Advertise(run=train.run, round=3)) is Reason.PROTOCOL
    assert Message.decode(site.answer(b"\xff" * 9), [Refused]).content.reason is Reason.PROTOCOL
    assert federation.account("a").spent == spent

    # No model, however wild, makes it fail or send anything but a finite update.
    update = ask(site, at[3], b"\xff" * len(model))
    assert len(update) == len(answer) and np.isfinite(np.frombuffer(update[8:], np.float32)).all()
    assert federation.account("a").spent > spent

    # A row may cause an error. So after one, nothing new leaves until the operator has seen it.
    again = offering(name="1" * 16)
    assert beginning(again) == messages.Done()
    first = train.model_copy(update={"run": again.terms.digest})
    with monkeypatch.context() as patch:
        patch.setattr(site_run.SiteRun, "train", lambda *_: {}["a cell"])
        assert ask(site, first, model) is Reason.FAILED
    federation.stop("a")
    site = federation.site("a", budget=10.0)
    assert beginning(again) == messages.Done() and ask(site, first, model) is Reason.FAILED
    assert "--clear_error" in federation.account("a").summary


def test_no_cell_changes_what_a_site_says_of_a_schema(federation):
    site = federation.site("a")
    usual = ask(site, describing(federation))
    assert usual == messages.Described(units=90)
    for changes in [
        {"classes": ["nobody", "has these"]},
        {"own_splits": []},
        {"client_column": "ward", "columns": [{"name": "age"}]},
        {"label_columns": ["ward"], "classes": ["east", "x"], "columns": [{"name": "age"}]},
    ]:
        assert ask(site, describing(federation, **changes)) == usual
    assert "no row fits" in federation.said["a"][0]
    assert ask(site, describing(federation, decimal_mark="auto")) is Reason.DATA
    assert ask(site, describing(federation, form="array", shape=[3])) is Reason.DATA


def test_the_servers_words_are_not_looked_for_among_cells(federation):
    rows = ["town,sign,ill", "york,rash,measles", *["leeds,1,yes", "hull,2,no"] * 20]
    (federation.folder / "a.csv").write_text("\n".join(rows))
    site = federation.site("a")
    for guess in ("measles", "mumps"):
        request = describing(federation, label_columns=[guess], columns=[{"name": "york"}])
        assert ask(site, request) is Reason.DATA


def test_a_file_that_has_changed_is_not_read_again(federation):
    site, file = federation.site("a"), federation.folder / "a.csv"
    file.write_text(f"{file.read_text()}\na,train,1,1,east,no")
    assert ask(site, describing(federation)) is Reason.DATA
    assert "Restart the site" in federation.said["a"][-1]


def test_pixels_are_clipped_however_many_miss_the_servers_range(tmp_path):
    pixels = np.random.default_rng(0).integers(200, 256, (30, 4, 4, 1), np.uint8)
    np.savez(tmp_path / "a.npz", x=pixels, y=np.arange(30) % 2)
    stored = dict(form="images", shape=[4, 4, 1], images={"white": 100.0}, classes=["0", "1"])
    reading = SiteSettings(data=str(tmp_path / "a.npz"), budget=1.0).for_reading()
    schema = Schema.from_json(stored)
    data = SiteData("a", reading, schema)
    rows = data.among(Members(schema, {"a": data.units})).train.x
    assert len(rows) == data.units and (rows == 255).all()
    assert "are outside" in str(SiteData("a", reading, schema, is_operators=True).fault)


def test_a_missing_column_is_named_to_the_operator_alone(federation):
    site = federation.site("a")
    assert ask(site, describing(federation, columns=[{"name": "weight"}])) is Reason.DATA
    assert "lacks the columns" in federation.said["a"][-1] and "weight" in federation.said["a"][-1]
    assert ask(site, describing(federation, unit="ward")) is Reason.UNIT


def test_a_pinned_schema_is_checked_at_once_and_no_other_is_taken(federation):
    schema = federation.folder / "schema.json"
    site = federation.site("a", schema=schema)
    assert ask(site, describing(federation)) == messages.Described(units=90)
    assert ask(site, describing(federation, classes=["yes", "x"])) is Reason.DATA
    file = federation.folder / "b.csv"
    file.write_text(file.read_text().replace("yes", "ja").replace("no", "nein"))
    with pytest.raises(UserError, match="not one of the classes"):
        federation.site("b", schema=schema)


def test_rows_are_not_taken_for_people_where_a_column_names_them(federation):
    file = federation.folder / "a.csv"
    header, *rows = file.read_text().splitlines()
    file.write_text(
        "\n".join([f"patient_id,{header}", *(f"{i // 3},{r}" for i, r in enumerate(rows))])
    )
    with pytest.raises(UserError, match="--privacy_unit=patient_id"):
        federation.site("a")
    federation.stop("a")
    with pytest.raises(UserError, match="nhs_number"):
        federation.site("a", privacy_unit="nhs_number")
    federation.stop("a")
    site = federation.site("a", privacy_unit="patient_id")
    assert ask(site, describing(federation, "patient_id")) == messages.Described(units=30)


def test_only_the_allowed_function_of_an_unchanged_file_runs(tmp_path):
    theirs, ours = tmp_path / "theirs.py", tmp_path / "ours.py"
    for file in (theirs, ours):
        file.write_text("from os import getcwd\n\ndef build(shape, classes): ...\n")
    allowed = code.Allowed([f"{ours}:build", "package:loss", "loss:huber"])
    sent = code.by_content({"model": f"{theirs}:build", "loss": "package:loss", "metrics": ["auc"]})
    assert str(tmp_path) not in repr(sent)
    assert allowed.local(sent) == sent | {"model": f"{ours}:build"}
    for spec in (
        sent["model"].replace("build", "getcwd"),
        f"{ours}:build",
        "hf:some/model",
        "loss:huber",
    ):
        with pytest.raises(Refusal):
            allowed.local({"model": spec})
    ours.write_text(ours.read_text() + "# Changed.\n")
    with pytest.raises(Refusal, match="SHA-256"):
        allowed.local(sent)


def test_a_site_takes_only_its_own_encoder_and_tokenizer(tiny_encoders):
    encoder = hub.Encoder.find(f"hf:{tiny_encoders / 'bert'}")
    text = {"form": "text", "shape": [8], "classes": ["0", "1"], "tokenizer": encoder.tokenizer(8)}
    sent = code.schema_to_send(Schema.from_json(text), encoder.spec)
    assert sent["tokenizer"] == f"hf:@{encoder.revision}"
    allowed = code.Allowed([f"hf:{encoder.name}"])
    assert allowed.schema(sent) == Schema.from_json(text)
    other = code.Allowed([f"hf:{tiny_encoders / 'resnet'}"])
    for site, stored in [(allowed, text), (other, sent), (code.Allowed([]), sent)]:
        with pytest.raises(Refusal):
            site.schema(stored)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"privacy_unit": "client"}, "Give --privacy_unit=example"),
        ({"schema": "public"}, "needs --schema=FILE"),
        ({"data": "all.csv"}, "does not take --data"),
        ({"accountant": "pld"}, "does not take --accountant=pld"),
        ({"initial_model": "run"}, "does not take --initial_model"),
        ({"model": lambda shape, classes: None}, "no data or code from Python"),
    ],
)
def test_train_refuses_what_real_sites_cannot_do(federation, flags, words):
    with pytest.raises(UserError, match=words):
        federation.train(**flags)
