"""The manual's commands, run on loopback with the embedded, made-up hospitals."""

import json
import shutil
from collections.abc import Callable
from importlib import resources
from pathlib import Path

from tff_adaptive.data.settings import HOSPITALS
from tff_adaptive.errors import UserError
from tff_adaptive.federation.processes import Processes, free_address


def run(folder: Path, say: Callable[[str], None]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UserError(f"--output_dir={folder} is not empty. Give a new folder.")
    with resources.as_file(resources.files("tff_adaptive.data") / HOSPITALS) as embedded:
        sites = [Path(shutil.copy(file, folder)).stem for file in sorted(embedded.glob("*.csv"))]
    say(f"In {folder}, each of {len(sites)} hospitals has a file of made-up patients.")
    with Processes(folder, say) as processes:
        where = f"--server={free_address()}", f"--sites={','.join(sites)}"
        processes.run("federation", "init", *where, "--output_dir=kits")
        processes.start("server", "federation", "server", "--kit=kits/server")
        # Only made-up or public rows may stand for the schema.
        example = f"{sites[0]}.csv", "schema.json", "--label_column=readmitted"
        processes.run("dataset", "schema", *example)
        for site in sites:
            own = f"--kit=kits/{site}", f"--data={site}.csv"
            processes.start(site, "federation", "site", *own, "--budget=3")
        public = "--federation=kits/admin", "--schema=schema.json", "--privacy_unit=example"
        processes.run("train", *public, "--epsilon=2", "--output_dir=run")
        processes.run("federation", "status", f"--kit=kits/{sites[0]}")
    for site in sites:
        scores = json.loads(next(folder.glob(f"kits/{site}/runs/*/scores.json")).read_bytes())
        say(f"Only {site} knows its exact test accuracy: {scores['test_accuracy']:.1%}.")
    say(f"The server and the sites have stopped. Their kits, logs and the run are in {folder}.")
