"""Trains with each party on a machine of its own, and compares that with the simulation.

    python -m benchmarks.separate_sites                  # four made-up hospitals
    python -m benchmarks.separate_sites --data=heart.csv --label_column=disease

A machine is a set of network, mount and process namespaces. It has one link, to the server, and
sees only its own folder of the parties' files. In the first run of each noise, a site, the server
and `train` are killed, and a link is cut.

It needs iproute2, util-linux and user namespaces, and changes no network or mount but its own. The
data must be public, since its exact schema is declared.
"""

import argparse
import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import resources
from pathlib import Path

from benchmarks import reporting
from tff_adaptive.cli import startup
from tff_adaptive.data.settings import HOSPITALS
from tff_adaptive.federation.issuing import issue
from tff_adaptive.federation.ledger import FILE, Ledger
from tff_adaptive.federation.processes import Processes
from tff_adaptive.store import layout

_HOST, _PORT = "10.0.0.1", 8443
_NOISES = {"own": {}, "shared": {"noise_at": "distributed", "secure_aggregation": True}}
_INSIDE = "--inside"
# Hides the whole data and all folders but one, and then gives up the right to undo that.
_CONFINED = """
set -e
cd "$1/$2"
mount -t tmpfs none "$1"
mkdir "$1/$2"
mount --no-canonicalize --bind . "$1/$2"
mount --bind /dev/null "$3"
cd "$1/$2"
shift 3
exec setpriv --bounding-set=-all --inh-caps=-all --no-new-privs "$@"
"""


def _shell(*words: str) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


class _Machines:
    """A folder and namespaces for the server, the admin and each site."""

    def __init__(self, root: Path, data: Path, sites: list[str]) -> None:
        self.root, self._data, self.names = root, data, ["server", "admin", *sites]
        _shell("mount", "-t", "tmpfs", "none", "/run")  # Where `ip` keeps its names.
        for number, name in enumerate(self.names):
            _shell("ip", "netns", "add", name)
            self.ip(name, "link set lo up")
            if number:
                own, link = f"10.0.0.{number + 1}", f"link{number}"
                self.ip("server", f"link add {link} type veth peer name eth0 netns {name}")
                self.ip("server", f"address add {_HOST} peer {own} dev {link}")
                self.ip(name, f"address add {own} peer {_HOST} dev eth0")
                self.ip("server", f"link set {link} up")
                self.ip(name, "link set eth0 up")

    def ip(self, name: str, command: str) -> None:
        _shell("ip", "-n", name, *command.split())

    def wrapper(self, name: str) -> list[str]:
        return [
            *("ip", "netns", "exec", name, "unshare", "--mount", "--pid", "--fork"),
            *("--kill-child", "--mount-proc", "sh", "-c", _CONFINED, "sh"),
            *(str(self.root), name, str(self._data)),
        ]

    def seen_by(self, name: str) -> list[str]:
        """Returns the data that a party can read, where it listens, and its packets for others."""
        files = self.root.as_posix(), self._data.as_posix()
        found = _shell(*self.wrapper(name), "find", *files, "-name", "*.csv", "-size", "+0").split()
        listening = _shell("ip", "netns", "exec", name, "ss", "-Hlntu").splitlines()
        counters = _shell("ip", "netns", "exec", name, "cat", "/proc/net/snmp").splitlines()
        unrouted = dict(zip(counters[0].split(), counters[1].split(), strict=True))["OutNoRoutes"]
        return [
            " ".join(Path(file).name for file in found) or "none",
            " ".join(line.split()[4] for line in listening) or "nowhere",
            unrouted,
        ]


def _made_up(path: Path) -> Path:
    lines = []
    for file in sorted((resources.files("tff_adaptive.data") / HOSPITALS).iterdir(), key=str):
        header, *rows = file.read_text().splitlines()
        lines += [f"{Path(file.name).stem},{row}" for row in rows]
    path.write_text("\n".join([f"hospital,{header}", *lines]))
    return path


def _deal(data: Path, column: str, root: Path) -> list[str]:
    """Gives each party a folder with its kit, and each site its own rows."""
    with data.open(newline="") as file:
        header, *rows = csv.reader(file)
    place = header.index(column)
    sites = sorted({row[place] for row in rows})
    issue(f"{_HOST}:{_PORT}", sites, root)
    for site in sites:
        with (root / site / f"{site}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *(row for row in rows if row[place] == site)])
    return sites


def _start(processes: Processes, name: str, budget: float) -> None:
    own = (
        f"--data={name}.csv",
        f"--budget={budget}",
        "--accept=shared_noise",
        "--schema=schema.json",
    )
    words = ("server",) if name == "server" else ("site", *own)
    processes.start(name, "federation", *words, "--kit=.")


def _with_faults(processes: Processes, machines: _Machines, run: Path, budget: float) -> None:
    """Does each harm once another round has been logged."""
    site, log = machines.names[2], run / layout.METRICS

    def rounds() -> int:
        return len(log.read_bytes().splitlines()) if log.exists() else 0

    for victim in (site, "server", "link", "admin"):
        done = rounds()
        processes.wait("admin", until=lambda done=done: rounds() > done + 1)
        print(f"After round {rounds()}: stopping {victim}.", flush=True)
        if victim == "link":
            machines.ip("server", "link set link3 down")
            time.sleep(3)
            machines.ip("server", "link set link3 up")
            continue
        processes.kill(victim)
        if victim == "admin":
            processes.start("admin", "train", "--resume", f"--output_dir={run.name}")
        else:
            _start(processes, victim, budget)


def _on_sites(machines: _Machines, logs: Path, runs: dict[str, dict], seeds: int) -> dict:
    """Returns the noise multiplier and the accuracies of each kind of run."""
    found, root, sites = {}, machines.root, machines.names[2:]
    budget = seeds * sum(flags["epsilon"] for flags in runs.values())
    with Processes(logs, lambda _: None, machines.wrapper) as processes:
        for name in ("server", *sites):
            _start(processes, name, budget)
        for noise, flags in runs.items():
            words, accuracies = [f"--{name}={value}" for name, value in flags.items()], []
            for seed in range(seeds):
                run = root / "admin" / f"{noise}{seed}"
                own = "--federation=.", "--schema=schema.json", f"--output_dir={run.name}"
                processes.start("admin", "train", *own, *words)
                if not seed:
                    _with_faults(processes, machines, run, budget)
                processes.wait("admin")
                name = layout.read_json(run / layout.FEDERATION)["name"]
                files = (root / site / "runs" / name / "scores.json" for site in sites)
                scores = [layout.read_json(file)["test_accuracy"] for file in files]
                accuracies.append(statistics.fmean(scores))
                print(f"{run.name}: {accuracies[-1]:.1%}", flush=True)
            found[noise] = layout.read_json(run / layout.SUMMARY)["noise_multiplier"], accuracies
        rows = [[name, *machines.seen_by(name)] for name in machines.names]
    header = ["machine", "data that it can read", "it listens at", "packets without a route"]
    reporting.print_table(
        "The machines. The server has no route to a site that is cut off", header, rows
    )
    spent = ([s, Ledger.account_in(root / s / FILE).summary] for s in sites)
    reporting.print_table("The ledgers", ["site", "account"], list(spent))
    return found


def _simulated(scratch: Path, runs: dict[str, dict], seeds: int, **data: object) -> dict:
    startup.prepare()
    import tff_adaptive

    startup.after_imports()

    found = {}
    same = {"accountant": "rdp", "metrics_share": 0.1, "train_alone": False, "verbose": False}
    for noise, flags in runs.items():
        summaries = [
            tff_adaptive.train(
                **data, **flags, **same, seed=seed, output_dir=scratch / f"{noise}{seed}"
            ).summary
            for seed in range(seeds)
        ]
        accuracies = [summary["test_accuracy_mean_of_clients"] for summary in summaries]
        found[noise] = summaries[0]["noise_multiplier"], accuracies
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="A CSV file with two or more sites.")
    parser.add_argument("--client_column", default="hospital")
    parser.add_argument("--label_column", default="readmitted")
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--delta", type=float, default=1e-4)
    parser.add_argument("--seeds", type=int, default=5, help="Runs of each kind, at least 2.")
    parser.add_argument("--output_dir", type=Path, help="A new folder for the kits, runs and logs.")
    parser.add_argument(_INSIDE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.seeds < 2:
        parser.error("--seeds must be at least 2.")
    if not options.inside:
        again = sys.executable, "-m", __spec__.name, *sys.argv[1:], _INSIDE
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "--mount", *again])

    folder = (options.output_dir or Path(tempfile.mkdtemp())).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"{reporting.describe_machine()}\nThe kits, runs and logs go to {folder}.", flush=True)
    data = (options.data or _made_up(folder / "all.csv")).resolve()
    root, schema = folder / "machines", folder / "schema.json"
    sites = _deal(data, options.client_column, root)
    with Processes(folder, print) as processes:
        roles = f"--client_column={options.client_column}", f"--label_column={options.label_column}"
        processes.run("dataset", "schema", str(data), str(schema), *roles)
    for name in ("admin", *sites):
        (root / name / schema.name).write_bytes(schema.read_bytes())
    budget = {"privacy_unit": "example", "epsilon": options.epsilon, "delta": options.delta}
    runs = {noise: budget | flags for noise, flags in _NOISES.items()}
    results = {
        "on sites": _on_sites(_Machines(root, data, sites), folder, runs, options.seeds),
        "simulated": _simulated(folder, runs, options.seeds, data=str(data), schema=str(schema)),
    }
    rows = [
        [noise, where, f"{multiplier:g}", f"{statistics.fmean(each):.1%}", f"{spread:.1%}"]
        for noise in runs
        for where, found in results.items()
        for multiplier, each in [found[noise]]
        for spread in [statistics.stdev(each)]
    ]
    header = ["noise", "where", "noise multiplier", "accuracy", "standard deviation"]
    reporting.print_table(f"Means of the sites' accuracies, {options.seeds} runs", header, rows)


if __name__ == "__main__":
    main()
