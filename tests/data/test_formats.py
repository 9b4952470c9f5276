"""The same examples in any format give the same population."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"


def png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def saved(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def halves(w):
    return (("train", ~w.is_test), ("test", w.is_test))


def rows(w):
    splits = np.where(w.is_test, "test", "train").tolist()
    return list(zip(splits, w.ids.tolist(), w.images, w.labels.tolist(), strict=True))


def own_npz(w, folder):
    path = folder / "own.npz"
    np.savez_compressed(path, images=w.images, labels=w.labels, client_ids=w.ids, is_test=w.is_test)
    return path


def keras_npz(w, folder):
    """White on black, flat floats, one-hot labels, ids as bytes, and rows in reverse."""
    arrays = {}
    for split, mask in halves(w):
        arrays[f"X_{split}"] = (1 - w.images[mask].reshape(-1, 784) / 255)[::-1]
        arrays[f"y_{split}"] = np.eye(5)[w.labels[mask]][::-1]
        arrays[f"{split}_users"] = np.char.encode(w.ids[mask])[::-1]
    return saved(folder, **arrays)


def torch_npz(w, folder):
    x = np.asfortranarray(w.images[:, None].astype(">i8"))
    return saved(
        folder, data=x, targets=w.labels[:, None] * 1.0, writer_id=w.ids, is_test=w.is_test
    )


def hdf5(w, folder):
    for split, mask in halves(w):
        with h5py.File(folder / f"fed_emnist_{split}.h5", "w") as file:
            for client in set(w.ids):
                own = mask & (w.ids == client)
                file[f"examples/{client}/pixels"] = w.images[own].astype(np.float32) / 255
                file[f"examples/{client}/label"] = w.labels[own]
    return folder


def hdf5_training_file(w, folder):
    return hdf5(w, folder) / "fed_emnist_train.h5"


def hdf5_arrays(w, folder):
    with h5py.File(folder / "data", "w") as file:
        for split, mask in halves(w):
            file[f"{split}/images"], file[f"{split}/labels"] = w.images[mask], w.labels[mask]
            file[f"{split}/clients"] = w.ids[mask].tolist()
    return folder / "data"


def leaf(w, folder):
    for split, mask in halves(w):
        for part, users in enumerate((["f10", "007"], ["7", "Zoë"])):
            data = {}
            for user in users:
                own = mask & (w.ids == user)
                x = w.images[own].reshape(-1, 784) / 255
                data[user] = {"x": x.tolist(), "y": w.labels[own].tolist()}
            counts = [len(data[user]["y"]) for user in users]
            content = json.dumps({"users": users, "num_samples": counts, "user_data": data})
            put(folder / split / f"all_data_{part}_keep_0_{split}_9.json", content)
            put(folder / "all_data" / f"all_data_{part}.json", content)
    return folder


def json_lines(w, folder):
    records = [dict(split=s, user=c, image=x.tolist(), label=y) for s, c, x, y in rows(w)]
    return put(
        folder / "data.jsonl.bz2", bz2.compress("\n".join(map(json.dumps, records)).encode())
    )


def flower(w, folder):
    for split, mask in halves(w):
        columns = {
            "image": [{"bytes": png(image), "path": None} for image in w.images[mask]],
            "writer_id": w.ids[mask],
            "hsf_id": w.labels[mask] * 0,
            "character": w.labels[mask],
        }
        parquet.write_table(pyarrow.table(columns), folder / f"{split}-00000-of-00001.parquet")
    put(folder / "README.md", "# FEMNIST")
    return folder


def parquet_lists(w, folder):
    columns = dict(x=w.images.tolist(), y=w.labels, is_test=w.is_test)
    columns["client"] = pyarrow.array(w.ids).dictionary_encode()
    parquet.write_table(pyarrow.table(columns), folder / "data.csv", row_group_size=5)
    return folder / "data.csv"


def pixel_csv(w, folder):
    """Zipped, with the columns in alphabetical order, so that pixel10 comes before pixel2."""
    order = sorted(range(784), key=str)
    lines = [",".join(["writer", "split", "label", *(f"pixel{i}" for i in order)])]
    lines += [",".join(map(str, [c, s, y, *(255 - x.ravel()[order])])) for s, c, x, y in rows(w)]
    with zipfile.ZipFile(folder / "data.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", "\n".join(lines))
    return folder / "data.zip"


def image_folders(w, folder):
    for i, (split, client, image, label) in enumerate(rows(w)):
        # Grey drawings are often saved as colour, or as black ink on transparency.
        ink = np.dstack([image * 0] * 3 + [255 - image])
        forms = (image, np.dstack([image] * 3), ink, image.astype(np.uint16) * 257)
        put(folder / split / client / str(label) / f"{i}.PNG", png(forms[i // 4 % 4]))
    put(folder / "train" / "7" / "Thumbs.db", "x")
    put(folder / "train" / "7" / "._1.png", "x")
    return folder


def zipped_images(w, folder):
    image_folders(w, folder / "images")
    return shutil.make_archive(folder / "data", "zip", folder, "images")


def tarred_leaf(w, folder):
    return shutil.make_archive(folder / "data", "gztar", leaf(w, folder / "leaf"))


def npz_for_each_client(w, folder):
    for client in set(w.ids):
        own = w.ids == client
        np.savez(folder / f"{client}.npz", x=w.images[own], y=w.labels[own], is_test=w.is_test[own])
    return folder


def hdf5_with_other_names(w, folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for split, mask in halves(w):
            file[f"{split}_set_scans"], file[f"{split}_set_grade"] = w.images[mask], w.labels[mask]
            file[f"{split}_set_patient"] = w.ids[mask].tolist()
        file["kinds"] = [b"round", b"square"]
    return folder / "data.h5"


def hdf5_group_for_each_client(w, folder):
    with h5py.File(folder / "data.h5", "w") as file:
        for client in set(w.ids):
            for name, array in dict(x=w.images, y=w.labels, is_test=w.is_test).items():
                file[f"{client}/{name}"] = array[w.ids == client]
    return folder / "data.h5"


WRITERS = [own_npz, keras_npz, torch_npz, hdf5, hdf5_training_file, hdf5_arrays, leaf]
WRITERS += [json_lines, flower, parquet_lists, pixel_csv, image_folders]
WRITERS += [zipped_images, tarred_leaf, hdf5_with_other_names, hdf5_group_for_each_client]


@pytest.fixture(scope="module")
def expected(writers):
    w = writers
    return Population.from_arrays(w.images, w.labels, w.ids, is_test=w.is_test)


def test_each_client_gets_its_own_rows(writers, expected, held):
    for split, _ in halves(writers):
        wanted = {
            client: sorted(
                (y, x.tobytes()) for s, c, x, y in rows(writers) if (s, c) == (split, client)
            )
            for client in ("007", "7", "Zoë", "f10")
        }
        assert held(expected.splits[split]) == wanted
    assert (expected.input_shape, expected.num_classes) == ((28, 28, 1), 5)
    assert not expected.simulated_clients


@pytest.mark.parametrize("write", WRITERS)
def test_format_gives_the_same_population(write, writers, expected, load, tmp_path):
    population = load(write(writers, tmp_path))
    np.testing.assert_array_equal(population.train.x, expected.train.x)
    assert population.sha256 == expected.sha256


def test_an_npz_for_each_client(writers, expected, load, tmp_path):
    folder = npz_for_each_client(writers, tmp_path)
    assert load(folder, client_column="filename").sha256 == expected.sha256


def test_arrays_with_names_of_the_users_own(load, tmp_path):
    x, y = np.arange(24.0).reshape(8, 3), np.arange(8) % 2
    wanted = Population.from_arrays(x, y, y).sha256
    path = saved(tmp_path, train_set_x=x, train_set_y=y, train_set_who=y, kinds=["a", "b"])
    assert load(path, label_column="train_set_y", client_column="who").sha256 == wanted
    path = saved(tmp_path, signals=x, stage=y, who=y, spare=x)
    with pytest.raises(UserError, match=r"--label_column.*--client_column.*--ignore_columns"):
        load(path)
    flags = dict(label_column="stage", client_column="who", ignore_columns=("spare",))
    assert load(path, **flags).sha256 == wanted


@pytest.mark.parametrize("name", ["../escaped.csv", "{}/escaped.csv", "link"])
def test_unpacking_stays_in_its_folder(name, load, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    member = tarfile.TarInfo(name.format(tmp_path))
    if name == "link":
        member.type, member.linkname = tarfile.SYMTYPE, str(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(member)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../escaped.csv", "a,label")
    for path in ("a.tar", "a.zip"):
        with pytest.raises(UserError, match="paths that lead out of it"):
            load(tmp_path / path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "a.zip"]


def test_kaggles_letters_are_those_of_the_idx_files(writers, load, idx_bytes, tmp_path):
    x, y = writers.images, np.array([1, 9, 26] * 8)
    idx = put(tmp_path / "emnist-letters-train-images-idx3-ubyte", idx_bytes(x))
    put(tmp_path / "emnist-letters-train-labels-idx1-ubyte", idx_bytes(y))
    np.savetxt(tmp_path / "emnist-letters-train.csv", np.c_[y, x.reshape(24, -1)], "%d", ",")
    population = load(tmp_path / "emnist-letters-train.csv")
    assert (population.sha256, population.class_names) == (load(idx).sha256, load(idx).class_names)
    with pytest.raises(UserError, match="not one of the classes '0', '1'"):
        load(tmp_path / "emnist-letters-train.csv", classes="digits")


def test_folders_named_as_columns_are_columns(load, tmp_path):
    x, y = np.arange(24) / 24, np.arange(24) // 4 % 2
    users, splits = [f"u {i % 4}" for i in range(24)], ["train"] * 16 + ["test"] * 8
    table = pyarrow.table(dict(user_id=users, split=splits, a=x, label=y))
    for part in range(3):
        name = f"day{part}-{{i}}.parquet"
        some = table.slice(8 * part, 8)
        parquet.write_to_dataset(some, tmp_path, ["split", "user_id"], basename_template=name)
    assert load(tmp_path).sha256 == Population.from_arrays(x, y, users, is_test=x > 0.65).sha256


def test_parquets_times_are_dates_and_an_ignored_column_is_never_converted(load, tmp_path):
    when = pyarrow.array(86400 * 10**9 * np.arange(8) + 1, pyarrow.timestamp("ns"))
    tags = pyarrow.array([[("k", 1)]] * 8, pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    table = pyarrow.table(dict(user=["u"] * 8, when=when, tags=tags, label=[0, 1] * 4))
    parquet.write_table(table, tmp_path / "t.parquet")
    wanted = Population.from_arrays(np.arange(8), [0, 1] * 4, ["u"] * 8).sha256
    assert load(tmp_path / "t.parquet", ignore_columns=("tags",)).sha256 == wanted
    assert len(load(tmp_path / "t.parquet", ignore_columns=("when",)).categories[0]) == 1


def test_the_full_stops_of_a_test_file_make_no_classes(load, tmp_path):
    for name, dot in (("a.data", ""), ("a.test", ".")):
        put(tmp_path / name, "".join(f"{i},red,{'lh'[i % 2] * 3}{dot}\n" for i in range(8)))
    population = load(tmp_path, label_column="3")
    assert population.class_names == ("hhh", "lll")
    assert (len(population.train.y), len(population.test.y)) == (8, 8)


@pytest.mark.parametrize("packed", [False, True])
def test_sqlite_gives_the_same_population(packed, writers, expected, load, write_sqlite, tmp_path):
    path = write_sqlite(tmp_path / "what?#%.db", rows(writers))
    if packed:
        put(path, lzma.compress(path.read_bytes(), lzma.FORMAT_ALONE, preset=0))
    assert load(path).sha256 == expected.sha256


@pytest.mark.parametrize("name", ["emnist-digits-{}", "{}"])
@pytest.mark.parametrize("given", ["", "images-idx3-ubyte.gz", "labels-idx1-ubyte"])
def test_idx_is_upright_on_white(name, given, writers, load, idx_bytes, tmp_path):
    w = writers
    stored = 255 - (w.images.transpose(0, 2, 1) if "emnist" in name else w.images)
    for split, mask in halves(w):
        stem = name.format("t10k" if (name, split) == ("{}", "test") else split)
        put(tmp_path / f"{stem}-images-idx3-ubyte.gz", gzip.compress(idx_bytes(stored[mask])))
        put(tmp_path / f"{stem}-labels-idx1-ubyte", idx_bytes(w.labels[mask]))
        put(tmp_path / f"{stem}-labels-idx1-ubyte.gz", gzip.compress(idx_bytes(w.labels[mask])))
    population = load(tmp_path / (given and f"{name.format('train')}-{given}"), num_clients=4)
    wanted = Population.from_arrays(w.images, w.labels, is_test=w.is_test, num_clients=4)
    assert population.sha256 == wanted.sha256
    assert ("transposed" in " ".join(population.notes)) == ("emnist" in name)


def test_emnist_letters_start_at_one(writers, load, idx_bytes, tmp_path):
    put(tmp_path / "emnist-letters-train-images-idx3-ubyte", idx_bytes(writers.images))
    put(tmp_path / "emnist-letters-train-labels-idx1-ubyte", idx_bytes(np.array([1, 26] * 12)))
    population = load(tmp_path)
    assert {population.class_names[y] for y in population.train.y} == {"A", "Z"}
    put(tmp_path / "emnist-digits-train-images-idx3-ubyte", idx_bytes(writers.images))
    with pytest.raises(UserError, match="its labels are not beside it"):
        load(tmp_path)
    put(tmp_path / "emnist-digits-train-labels-idx1-ubyte", idx_bytes(writers.labels))
    with pytest.raises(UserError, match="several data sets"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "transposed", "flags"),
    [
        ("data.csv", True, {}),
        ("emnist-mnist.csv", True, {}),
        ("mnist.csv", False, {}),
        ("data.csv", False, {"orientation": "keep"}),
        ("mnist.csv", True, {"orientation": "transpose"}),
    ],
)
def test_csv_without_header(name, transposed, flags, writers, load, tmp_path):
    w = writers
    stored = 255 - (w.images.transpose(0, 2, 1) if transposed else w.images)
    np.savetxt(tmp_path / name, np.c_[w.labels, stored.reshape(24, -1)], "%d", ",")
    wanted = Population.from_arrays(w.images, w.labels)
    assert load(tmp_path / name, **flags).sha256 == wanted.sha256


def test_labels_last_are_not_taken_for_a_pixel(writers, load, tmp_path):
    w, path = writers, tmp_path / "data.csv"
    np.savetxt(path, np.c_[w.images.reshape(24, -1), w.labels], "%d", ",")
    with pytest.raises(UserError, match="--label_column=785"):
        load(path)
    assert (
        load(path, label_column="785").sha256 == Population.from_arrays(w.images, w.labels).sha256
    )


def test_colour_folders_without_clients(load, tmp_path):
    for i in range(6):
        red = np.full((6, 4, 3), (200, i, 0), np.uint8)
        put(tmp_path / ("cat", "dog")[i % 2] / f"{i}.png", png(red))
    population = load(tmp_path)
    assert (population.input_shape, population.class_names) == ((6, 4, 3), ("cat", "dog"))
    assert (population.train.x[..., 0] == 200).all()
    assert (population.train.x[:, 0, 0, 1] % 2 == population.train.y).all()

    put(tmp_path / "dog" / "big.png", png(np.full((12, 12), 9, np.uint8)))
    with pytest.raises(UserError, match=r"big\.png is 12 high.*--image_shape=6,4"):
        load(tmp_path)
    assert load(tmp_path, image_shape=("3", "5")).input_shape == (3, 5, 3)
    assert load(tmp_path, image_shape=("3", "5", "1")).input_shape == (3, 5, 1)
    put(tmp_path / "dog" / "big.png", png(red)[:45])
    with pytest.raises(UserError, match=r"big\.png cannot be read"):
        load(tmp_path)


def test_one_file_for_each_client(load, held, tmp_path):
    put(tmp_path / "north.csv", "a,b,label\n1,2,0\n1,2,0\n")
    put(tmp_path / "south.csv", "label,B,A\n1,4,3\n1,4,3\n")
    with pytest.raises(UserError, match="--client_column=filename"):
        load(tmp_path)
    assert held(load(tmp_path, client_column="filename").train) == {
        "north": [(0, np.float32([1, 2]).tobytes())],
        "south": [(1, np.float32([3, 4]).tobytes())],
    }
    for number, name in enumerate(("north", "south")):
        (tmp_path / f"{name}.csv").rename(tmp_path / f"client_{number}.csv")
    assert load(tmp_path).train.ids.tolist() == ["client_0", "client_1"]
    put(tmp_path / "client_2.csv", "a,c,label\n1,2,0\n")
    with pytest.raises(UserError, match="differ in the columns 'b', 'c'"):
        load(tmp_path)


@pytest.mark.parametrize(
    "write", [own_npz, keras_npz, hdf5_arrays, parquet_lists, pixel_csv, json_lines]
)
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.98])
def test_a_truncated_file_is_refused_by_name(write, kept, writers, load, tmp_path):
    path = write(writers, tmp_path)
    put(path, path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{path.name} is damaged"):
        load(path)


@pytest.mark.parametrize("write", [own_npz, torch_npz])
def test_a_flipped_bit_in_an_npz_is_noticed(write, writers, load, tmp_path):
    path = write(writers, tmp_path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    with pytest.raises(UserError, match="damaged"):
        load(put(path, bytes(data)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x80\x04\x95", "pickle"),
        (b"(dp0\nVx\np1\nI1\ns.", "pickle"),
        (b"\x93NUMPY\x01\x00", "single array"),
        (b"<!DOCTYPE html><p>a,b</p>", "web page"),
        (bytes(range(1, 200)), "no format"),
        (b"\0\0\x08\x03\0\0", "labels are not beside it"),
    ],
)
def test_other_files_get_advice(content, message, load, tmp_path):
    with pytest.raises(UserError, match=message):
        load(put(tmp_path / "data", content))


def test_objects_in_an_npz_are_never_unpickled(load, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    with pytest.raises(UserError, match="'y' holds pickled"):
        load(saved(tmp_path, x=np.zeros((1, 2)), y=np.array([Marker()])))
    assert not (tmp_path / "unpickled").exists()


def test_the_advice_for_a_pickled_dictionary_works(load, tmp_path):
    path = saved(tmp_path, data={"x": np.eye(4), "y": np.arange(4)})
    with pytest.raises(UserError, match="pickled") as error:
        load(path)
    advice = str(error.value).rpartition("arrays: ")[2]
    eval(advice, {"np": np, "path": path, "new_path": tmp_path / "new.npz"})
    assert load(tmp_path / "new.npz").input_shape == (4,)


def test_client_ids_that_fit_no_split_are_not_dropped(load, tmp_path):
    x, y = np.eye(4), np.arange(4)
    with pytest.raises(UserError, match="client_ids_train"):
        load(saved(tmp_path, x_train=x, y_train=y, x_test=x, y_test=y, client_ids=y))


def test_size_limits(load, monkeypatch, tmp_path):
    put(tmp_path / "labels-idx1", b"\0\0\x08\x01\0\0\0\0")
    with pytest.raises(UserError, match="4,294,967,295 examples, and the limit"):
        load(put(tmp_path / "images-idx3", b"\0\0\x08\x03" + b"\xff" * 12))
    with h5py.File(tmp_path / "hollow.h5", "w") as file:
        file.create_dataset("x", (10**8, 10**6), "f4", chunks=(1, 100))
        file["y"] = [0]
    with pytest.raises(UserError, match="memory"):
        load(tmp_path / "hollow.h5")

    monkeypatch.setattr("tff_adaptive.limits.EXPANSION_FREE_BYTES", 1 << 20)
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros((2, 1 << 18)), y=[0, 1])
    text = put(tmp_path / "blank.csv.bz2", bz2.compress(b"a,label\n" + b"1,0\n" * (1 << 19)))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a.csv", "1,0\n" * (1 << 19))
    for path in (tmp_path / "zeros.npz", text, tmp_path / "a.zip"):
        with pytest.raises(UserError, match="unpacks to over 500 times"):
            load(path)


def test_a_misspelt_name_gets_a_suggestion(load):
    with pytest.raises(UserError, match="Did you mean emnist"):
        load("emnst")


@pytest.mark.skipif(not SHARED.exists(), reason="needs LEAF's federated EMNIST")
def test_real_femnist_and_leaf(load):
    digits = load(SHARED / "femnist.npz", classes="digits")
    assert (len(digits.train), len(digits.train.y), len(digits.test.y)) == (3580, 362642, 40311)
    five = load(SHARED / "leaf")
    assert (len(five.train), len(five.train.y), len(five.test.y)) == (5, 779, 89)
    assert np.median(five.train.x) == np.median(digits.train.x[:100]) == 255
