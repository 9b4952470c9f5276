"""Private selection, with its trials in this process."""

import json
import random
import secrets
import stat

import pytest

from tff_adaptive.data.load import load_source
from tff_adaptive.errors import UserError
from tff_adaptive.privacy import search
from tff_adaptive.runs import api, preparation
from tff_adaptive.store.record import read_record
from tff_adaptive.sweep import compare as commands
from tff_adaptive.sweep.worker import SEARCH


class InProcess:
    size, interrupts_at = 1, None

    def __init__(self):
        self.started = []

    def start(self, path, flags):
        if len(self.started) == self.interrupts_at:
            self.interrupts_at = None
            raise KeyboardInterrupt
        self.started.append(path)
        given = {**flags, "output_dir": path, "resume": True}
        shared = given.pop(SEARCH)
        api.train_with(load_source, given, verbose=False, known_to_save=True, search=shared)

    def wait(self):
        return self.started[-1], ""

    def close(self):
        pass


@pytest.fixture
def people(tmp_path):
    rows = (f"p{n // 10},{n % 3 - 1},{'abc'[n % 3]}\n" for n in range(4000))
    (tmp_path / "people.csv").write_text("client,x,label\n" + "".join(rows))
    return ["--private_selection", f"--data={tmp_path / 'people.csv'}", "--rounds=5"]


def test_it_releases_only_the_best_under_one_epsilon(sweep, out, people, monkeypatch, capsys):
    pool, schemas, prepare = InProcess(), [], preparation.prepare
    pool.interrupts_at = 1
    monkeypatch.setattr(secrets, "token_bytes", random.Random(0).randbytes)
    monkeypatch.setattr(commands, "_pool", lambda *_: pool)
    monkeypatch.setattr(search, "draw_trials", lambda *_: [0, 1])
    monkeypatch.setattr(preparation, "prepare", lambda *a: schemas.append(1) or prepare(*a))
    flags = [
        *people,
        "--epsilon=20",
        "--server_learning_rate=1e-9,1",
        "--model=mlp",
        "--clients_per_round=40",
    ]
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        sweep(*flags)
    monkeypatch.setattr(search, "draw_trials", None)
    with pytest.raises(UserError, match="A search cannot change"):
        sweep(*flags, "--selection_trials=4")
    sweep("--resume")

    assert [path.name for path in pool.started] == ["trial-1", "trial-2", "trial-2"]
    assert schemas == [1] and "server_learning_rate=1." in capsys.readouterr().out
    assert sorted(path.name for path in out.iterdir()) == ["release", "trials"]
    assert stat.S_IMODE((out / "trials").stat().st_mode) == 0o700
    released, *trials = (
        json.loads((path / "summary.json").read_text()) for path in (out / "release", *pool.started)
    )
    assert released["safe_to_share"] and not any(each["safe_to_share"] for each in trials)
    assert 19.9 < released["epsilon"] == trials[0]["epsilon"] <= 20
    assert released["private_validation_accuracy"] == trials[1]["private_validation_accuracy"] > 0.6
    assert not [
        key for key in released if key.startswith(("test", "validation")) or "sha" in key[-6:-3]
    ]
    files = {path.name: path.read_bytes() for path in (out / "release").iterdir()}
    assert files.keys() == {"model.keras", "privacy.md", "flags.txt", "summary.json"}
    assert b"covers the whole search" in files["privacy.md"]
    assert not any(b"trial-" in content for content in files.values())
    winner, loser = read_record(out / "release"), read_record(pool.started[0])
    assert winner.schema == loser.schema and winner.privacy_plans[0]["preprocessing_delta"] > 0
    with pytest.raises(UserError, match="holds a private search"):
        sweep(out)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--epsilon=1,2", "Give one budget"),
        ("--noise_multiplier=1", "needs --epsilon"),
        ("--seeds=1", "Leave out --seeds"),
        ("--secure_aggregation", "does not hold against a server"),
        ("--sampling=poisson,min_separation", "differ in the neighbours"),
        ("--preprocessing_share=0.1,0.2", "differ in --preprocessing_share"),
        ("--algorithm=mrmtl", "one for each client"),
    ],
)
def test_what_has_no_argument_is_refused(sweep, out, people, flag, words):
    with pytest.raises(UserError, match=words):
        sweep(*people, flag)
    assert not (out / "trials").exists()
