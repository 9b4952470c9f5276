"""Archives as other programs write them, damaged ones, and what unpacking leaves behind."""

import io
import signal
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import pytest

from tff_adaptive import files
from tff_adaptive.data.readers import archives, formats
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile


@pytest.fixture
def unpack(tmp_path):
    def unpack(data):
        (tmp_path / "packed").write_bytes(data)
        root = archives.Unpacker(tmp_path).open(tmp_path / "packed", Path("packed")).content
        return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}

    return unpack


@pytest.mark.parametrize(
    "damage",
    [
        lambda tar: tar[:2048],
        lambda tar: tar[:2100],
        lambda tar: tar[:2561],
        lambda tar: tar[:2048] + b"?" + tar[2049:],
        lambda tar: tar[:2048] + bytes(1024) + tar[3072:],
    ],
)
def test_a_damaged_tar_is_refused(damage, unpack):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name in "abcd":
            member = tarfile.TarInfo(name)
            member.size = 2
            archive.addfile(member, io.BytesIO(b"42"))
    assert unpack(file.getvalue()) == dict.fromkeys("abcd", b"42")
    with pytest.raises(DamagedFile):
        unpack(damage(file.getvalue()))


def zipped(*names):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in names:
            archive.writestr(name, b"" if name.endswith("\\") else b"42")
    return file.getvalue()


def test_names_in_a_zip(unpack):
    data = zipped("set\\", "set\\a\\1", "set/UUUU/2", "set/caf_DOS/3", "set/├⌐/4")
    data = data.replace(b"UUUU", "да".encode()).replace(b"_DOS", "é ök".encode("cp437"))
    assert unpack(data) == dict.fromkeys(["a/1", "да/2", "café ök/3", "├⌐/4"], b"42")


def test_backslashes_do_not_lead_out_of_a_zip(unpack):
    with pytest.raises(UserError, match="lead out of it"):
        unpack(zipped("a\\..\\..\\b"))


@pytest.mark.parametrize("size", [0, 512, 1 << 16])
def test_hdf5_after_a_user_block(size, tmp_path):
    with h5py.File(path := tmp_path / "data", "w", userblock_size=size) as file:
        file["x"] = [1]
    assert formats.kind_of(archives.File(path, path, path)) == "HDF5"


def test_only_a_killed_process_loses_its_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    program = (
        "import os\nfrom tff_adaptive import files\nwith files.scratch() as folder:\n"
        "  (folder / 'raw').touch(); os.kill(os.getpid(), 9)"
    )
    other = tmp_path / "tff-adaptive-checkout"
    other.mkdir()
    with files.scratch() as ours:
        root = Path(files.__file__).parents[1]
        assert subprocess.call([sys.executable, "-c", program], cwd=root) == -signal.SIGKILL
        assert len(list(tmp_path.glob("*/raw"))) == 1
        files.clear_scratch()
        assert set(tmp_path.iterdir()) == {ours, other}
    assert list(tmp_path.iterdir()) == [other]


def test_a_suffix_names_the_test_split(load, tmp_path):
    for suffix, count in ("data", 6), ("test", 4):
        rows = "".join(f"u{i % 2},{i},{i % 2}\n" for i in range(count))
        (tmp_path / f"pair.{suffix}").write_text("user,a,label\n" + rows)
    population = load(tmp_path)
    assert (len(population.train.y), len(population.test.y)) == (6, 4)
