"""Whatever one client holds, the files that are safe to share differ only by noise."""

import dataclasses
import json
import logging
import math
import zipfile

import numpy as np
import pytest
from PIL import Image

import tff_adaptive
from tff_adaptive.config.config import Config
from tff_adaptive.data import assemble, kinds, release
from tff_adaptive.data.cells import Content
from tff_adaptive.data.load import load_source
from tff_adaptive.data.release import Release
from tff_adaptive.runs import preparation

CLIENTS, SECRET = 150, "zyzzyva"


def records(kind, rng):
    """Returns two records for each client."""
    found = []
    for row in range(2 * CLIENTS):
        own = {"patient": f"p{row // 2:03}", "split": "train"}
        own["label"] = ["cold", "flu"][rng.integers(2)]
        if kind == "text":
            own["text"] = " ".join(rng.choice(["so", "very", "ill", "well"], 5))
        elif kind in ("images", "pictures"):
            own["pixels"] = rng.integers(100, 256, (5, 4)) / 255
        else:
            own |= {"age": round(rng.normal(50, 9), 1), "smoker": ["yes", "no"][rng.integers(2)]}
            own |= {"town": ["Leeds", "York"][rng.integers(2)], "day": f"2020-03-{row % 28 + 1:02}"}
        if kind == "rows":
            del own["patient"]
        if kind == "numbers":
            own["label"] = int(rng.integers(4))
        found.append(own)
    return found


def changed(kind, own, rng):
    """Returns one client's records with anything but the header changed."""
    cells = [SECRET, "", "1e30", "1,5", "2,500", "13/01/2020", "$7", f"{SECRET} is my true name"]
    found = []
    for record in own * (1 if kind == "rows" else rng.choice([1, 1, 400])):
        found.append(dict(record))
    for name in rng.permutation([name for name in own[0] if name != "patient"])[
        : rng.integers(1, 4)
    ]:
        value = str(rng.choice(cells))
        if name == "split":
            value = str(rng.choice(["test", "validation", "test", SECRET]))
        elif name == "label":
            value = str(rng.choice([SECRET, "", "977", "5.5"]))
        elif name == "pixels":
            value = own[0][name].copy()
            value[: rng.choice([1, 5]), : rng.choice([1, 4])] = rng.choice(
                [1.01, 0, 200, -1e9, 0.3001]
            )
        for record in found:
            record[name] = value
    if kind == "json":
        key = str(rng.choice([SECRET, "text", "target", "x", "notes"]))
        found = [{key: [SECRET, [1, 2]][rng.integers(2)]} | record for record in found]
    return found


def written(kind, rows, folder):
    folder.mkdir()
    path = folder / "data"
    if kind == "json":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif kind == "images":
        with path.open("wb") as file:
            np.savez(file, **{name: [row[name] for row in rows] for name in rows[0]})
    elif kind == "pictures":
        for i, row in enumerate(rows[-2 * CLIENTS - 4 :]):
            split = row["split"] if row["split"] != SECRET else "train"
            own = path / split / row["patient"] / (row["label"] or "NA")
            own.mkdir(parents=True, exist_ok=True)
            levels = np.uint8(row["pixels"].clip(0, 1) * 255)
            tinted = np.dstack([levels, levels, levels // 2])
            is_odd = row["pixels"].min() < 0.39 or row["pixels"].max() > 1
            Image.fromarray(tinted if is_odd else levels).save(own / f"{i}.png")
        (path / "train" / "README.md").write_text("Scans")
        (path / "README.md").write_text("Scans")
    else:
        lines = [list(rows[0]), *(row.values() for row in rows)]
        path.write_text("".join(",".join(f'"{cell}"' for cell in line) + "\n" for line in lines))
    return path


def shared(path):
    """Returns all that preparing the data adds to the model and the report, or tells the plan."""
    config = Config.from_flags({"data": path, "epsilon": 8.0})
    source = load_source(config.data)
    prepared = preparation.prepare(config, source, b"secret")
    notes = [*prepared.raw.notes, *prepared.notes]
    outline = dataclasses.asdict(source.outline)
    return [prepared.schema.to_json(), notes, prepared.charge, len(prepared.raw.train), outline]


def check(kind, seeds, tmp_path, monkeypatch):
    """Gives the neighbour the first file's noised totals. Nothing else may then tell them apart.

    Names are not replayed, as the two files have other candidates: their totals get no noise.
    """
    noised, answers, moves = Release._noised, {}, []

    def replay(self, total, deviation):
        answer = noised(self, total, deviation)
        if self.purpose[-1] in ("names", "keys", "categories") or not 0 < deviation < math.inf:
            return total if deviation < math.inf else answer
        before, answer = answers.setdefault(self.purpose, (total, answer))
        assert total.shape == before.shape
        moves.append(np.sum((total - before) ** 2) / self.stddev**2)
        return answer

    monkeypatch.setattr(Release, "_noised", replay)
    rows, size = records(kind, np.random.default_rng(0)), 1 if kind == "rows" else 2
    first = shared(written(kind, rows, tmp_path / "first"))
    for seed in seeds:
        own = changed(kind, rows[:size], np.random.default_rng(seed))
        moves.clear()
        second = shared(written(kind, own + rows[size:], tmp_path / str(seed)))
        assert SECRET not in str(second) and second == first, (seed, own[0])
        # Replacing a client's data is twice the distance of removing it.
        assert math.sqrt(sum(moves)) <= 2 / first[2]["preprocessing_noise_multiplier"]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.ERROR)


@pytest.mark.parametrize("kind", ["table", "numbers", "rows", "json", "text", "images", "pictures"])
def test_one_client_decides_nothing(kind, tmp_path, monkeypatch):
    check(kind, range(4 if kind == "pictures" else 12), tmp_path, monkeypatch)


def any_word_makes_categories(cells, units, release):
    return Content.WORD if (cells.contents >= Content.WORD).any() else Content.NUMBER


def without_placeholders(x, y, units, rows, counted, placeholders, settings, group=assemble._group):
    return group(x, y, units, rows, counted, False, settings)


def one_vote_for_each_row(self, units, answers, options):
    return self.noised(np.bincount(answers[answers >= 0], minlength=options))


@pytest.mark.parametrize(
    "fault",
    [
        (release, "threshold", lambda *_: 0.0),
        (kinds, "vote", any_word_makes_categories),
        (assemble, "_group", without_placeholders),
        (Release, "vote", one_vote_for_each_row),
    ],
)
def test_a_planted_fault_is_seen(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(*fault)
    with pytest.raises(AssertionError, match="assert"):
        check("table", range(12), tmp_path, monkeypatch)


def test_no_shared_file_of_a_run_holds_one_clients_values(tmp_path):
    rows = records("json", np.random.default_rng(0))
    rows[0] = {f"{SECRET}_mg": 3} | rows[0] | dict.fromkeys(("label", "town", "age"), SECRET)
    data = written("json", rows, tmp_path / "in")
    run = tff_adaptive.train(data=data, rounds=1, output_dir=tmp_path / "run", verbose=False)
    assert run.summary["safe_to_share"] and run.summary["population"] == CLIENTS
    with zipfile.ZipFile(run.output_dir / "model.keras") as model:
        texts = [model.read(name) for name in model.namelist()]
    texts += [(run.output_dir / name).read_bytes() for name in ("privacy.md", "flags.txt")]
    assert any(b"Leeds" in text for text in texts)
    assert not any(SECRET.encode() in text for text in texts)
