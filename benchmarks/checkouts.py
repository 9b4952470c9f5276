"""Another commit of this project, to time beside the working tree in the same environment."""

import compileall
import subprocess
import sys
from pathlib import Path

from reporting import ROOT

RELEASE = "651d207"


def export(commit: str, folder: Path) -> Path:
    """Writes the commit's code into `folder`. Both it and the working tree get their bytecode."""
    archive = subprocess.run(
        ["git", "-C", ROOT, "archive", commit, "bin", "tff_adaptive"], capture_output=True
    )
    if archive.returncode:
        sys.exit(f"This clone has no commit {commit}: {archive.stderr.decode().strip()}")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    for root in (folder, ROOT):
        compileall.compile_dir(root / "tff_adaptive", quiet=1)
    return folder
