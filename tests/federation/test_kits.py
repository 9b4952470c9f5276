import shutil

import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.federation import kits
from tff_adaptive.federation.issuing import issue


def test_a_kit_holds_its_own_key_alone_and_only_its_owner_can_read_it(issued):
    keys = [(issued / name / kits.KEY).read_bytes() for name in ("server", "admin", *"abcd")]
    assert len(set(keys)) == 6
    for folder in issued.iterdir():
        files = list(folder.iterdir())
        assert sum(b"PRIVATE KEY" in file.read_bytes() for file in files) == 1
        assert not any(path.stat().st_mode & 0o077 for path in (folder, *files))


def test_a_signature_counts_only_for_its_site_and_its_statement(issued):
    a, b = (kits.Kit.read(issued / name) for name in "ab")
    signature = a.sign(b"this")
    assert b.is_signed_by("a", b"this", signature)
    assert not b.is_signed_by("a", b"that", signature)
    assert not b.is_signed_by("c", b"this", signature)
    assert not b.is_signed_by("a", b"this", b"")


@pytest.mark.parametrize(
    ("server", "sites", "words"),
    [
        ("localhost", ["a"], "must be HOST:PORT"),
        ("localhost:70000", ["a"], "must be HOST:PORT"),
        ("localhost:1", [], "from 1 to 100"),
        ("localhost:1", ["a", "A"], "A is taken"),
        ("localhost:1", ["admin"], "admin is taken"),
        ("localhost:1", ["../a"], "letters, digits"),
        ("localhost:1", ["admin.a"], "letters, digits"),
    ],
)
def test_bad_names_are_refused_before_anything_is_written(tmp_path, server, sites, words):
    with pytest.raises(UserError, match=words):
        issue(server, sites, tmp_path / "kits")
    assert not (tmp_path / "kits").exists()


def test_kits_are_never_overwritten(issued):
    with pytest.raises(UserError, match="not an empty folder"):
        issue("localhost:1", ["a"], issued)


def test_the_wrong_folder_is_named(issued, tmp_path):
    with pytest.raises(UserError, match=r"the kit of a\. This needs the admin's"):
        kits.Kit.read(issued / "a", role="admin")
    with pytest.raises(UserError, match="not a whole kit"):
        kits.Kit.read(issued)
    shutil.copytree(issued / "a", tmp_path / "a")
    shutil.copy(issued / "b" / kits.KEY, tmp_path / "a")
    with pytest.raises(UserError, match="not the key of a"):
        kits.Kit.read(tmp_path / "a")
