"""What a site has released and spent, in one SQLite file that also holds its secret.

An answer and its cost are committed together, before the answer leaves. So after any crash, an
answer that was sent is both paid for and there to be repeated.
"""

import contextlib
import datetime
import fcntl
import json
import math
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tff_adaptive.errors import UserError
from tff_adaptive.federation.budget import Curve, Filter
from tff_adaptive.federation.messages import Reason, Refusal
from tff_adaptive.privacy.accounting import format_epsilon, round_up
from tff_adaptive.privacy.settings import LARGEST_DEFAULT_DELTA
from tff_adaptive.wording import counted

FILE = "ledger.sqlite"
SCALES, ROUNDS, METRICS = "scales", "rounds", "metrics"
_FORMAT = 1
_TABLES = """
CREATE TABLE site (secret BLOB, budget REAL, delta REAL, renyi_order REAL, unit TEXT,
    failure TEXT);
CREATE TABLE runs (run TEXT PRIMARY KEY, began TEXT, divergence REAL);
CREATE TABLE answers (run TEXT, part TEXT, number INTEGER, request TEXT, survivors TEXT,
    body BLOB, kept BLOB, PRIMARY KEY (run, part, number));
"""


class Step(NamedTuple):
    """One release: a total of preprocessing, a round, or the test metrics. They count from 1."""

    run: str
    part: str
    number: int


class Account(NamedTuple):
    """`runs` has each one's name, date, last round, and the epsilon of all runs up to it."""

    budget: float | None
    delta: float | None
    spent: float
    runs: list[tuple[str, str, int, float]]
    failure: str

    @property
    def summary(self) -> str:
        at = f" at delta {self.delta:g}" if self.delta and math.isfinite(self.spent) else ""
        limit = "There is no limit" if self.budget is None else f"The budget is {self.budget:g}"
        spent = f"epsilon {format_epsilon(self.spent)}{at}"
        runs = counted(len(self.runs), "run")
        return f"{runs} so far, with {spent} in all. {limit}. {self.failure}".strip()


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.secret, self._budget, self._delta, self._order, *_ = self._one("SELECT * FROM site")

    @staticmethod
    @contextlib.contextmanager
    def opened(
        path: Path, budget: float | None, delta: float | None, unit: str = "example"
    ) -> Iterator["Ledger"]:
        """Opens or makes a site's ledger, for this process alone. None is no limit."""
        path = path.resolve()  # The lock goes by the name.
        path.touch(0o600)
        # SQLite's own locks would go with any descriptor of the file that we closed.
        with open(path.with_name(f"{path.name}.lock"), "wb") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another site is running with {path}. Stop it first.") from None
            with _connected(path, may_create=True) as database:
                fixed, order, known = database.execute("SELECT * FROM site").fetchone()[2:5]
                if order and unit != known:
                    raise UserError(
                        f"{path} has counted for --privacy_unit={known}, and what it has spent "
                        f"says nothing of --privacy_unit={unit}. Keep the first."
                    )
                if order and delta not in (None, fixed):
                    raise UserError(
                        f"--delta={delta:g} cannot replace {fixed:g}, at which {path} has counted "
                        "since its first release. Leave it out."
                    )
                with database:
                    values = budget, fixed if order else delta, unit
                    database.execute("UPDATE site SET budget = ?, delta = ?, unit = ?", values)
                yield Ledger(database)

    @staticmethod
    def account_in(path: Path) -> Account:
        """Reads a ledger, which a site may be using."""
        with _connected(path, may_create=False) as database:
            return Ledger(database).account()

    def account(self) -> Account:
        runs, total = [], 0.0
        rows = self._database.execute("SELECT * FROM runs ORDER BY rowid").fetchall()
        for run, began, divergence in rows:
            total += divergence
            epsilon = round_up(Filter(self._delta, self._order).epsilon(total))
            runs.append((run, began, self.last(run, ROUNDS), epsilon))
        return Account(
            self._budget, self._delta, runs[-1][-1] if runs else 0.0, runs, self.failure()
        )

    def note_failure(self, error: str | None) -> None:
        """Records an error that the site met on its rows. None clears it."""
        with self._database as database:
            database.execute("UPDATE site SET failure = ?", (error,))

    def failure(self) -> str:
        """Says why the site releases nothing, if that is so."""
        (error,) = self._one("SELECT failure FROM site")
        if error is None:
            return ""
        return (
            f"This site has released nothing since it met {error!r}. The server has seen that "
            "there was an error, which a row may have caused. Find the cause, and then start the "
            "site once with --clear_error."
        )

    def admit(self, cost: Curve, units: int) -> Filter:
        """Refuses a cost that the budget cannot pay. Returns the filter that would count it."""
        if self._order:
            found = Filter(self._delta, self._order)
        else:
            delta = self._delta or min(LARGEST_DEFAULT_DELTA, 1 / (10 * units))
            found = Filter.suited_to(cost, self._budget, delta)
        self.check(found, cost)
        return found

    def last(self, run: str, part: str) -> int:
        """Returns the number of the last step answered, or 0."""
        query = "SELECT max(number) FROM answers WHERE run = ? AND part = ?"
        return self._one(query, run, part)[0] or 0

    def answer(self, step: Step, request: str) -> bytes | None:
        """Returns the answer that was given to this request, or None if the step is a new one."""
        if step.number > self.last(step.run, step.part):
            return None
        found = self._one(f"SELECT request, body FROM answers WHERE {_AT}", *step)
        if not found or found[0] != request:
            raise Refusal(Reason.ANSWERED, f"Step {step.number} of its {step.part} is past.")
        return found[1]

    def kept(self, run: str) -> bytes | None:
        """Returns what the site kept after its last round, such as its optimizer's state."""
        found = self._one("SELECT kept FROM answers WHERE run = ? AND part = ?", run, ROUNDS)
        return found[0] if found else None

    def record(
        self, step: Step, request: str, under: Filter, cost: Curve, body: bytes, kept: bytes = b""
    ) -> None:
        """Pays for an answer and stores it. Only then may it be sent."""
        assert self._order in (None, under.order) and step.number > self.last(*step[:2])
        self.check(under, cost)
        now = datetime.datetime.now().isoformat(" ", "seconds")
        with self._database as database:
            fixed = under.delta, under.order
            database.execute("UPDATE site SET delta = ?, renyi_order = ?", fixed)
            database.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, 0)", (step.run, now))
            paid = cost[under.order], step.run
            database.execute("UPDATE runs SET divergence = divergence + ? WHERE run = ?", paid)
            if step.part == ROUNDS:  # `train` saves every round, so it repeats only the last.
                database.execute("DELETE FROM answers WHERE run = ? AND part = ?", step[:2])
            row = *step, request, body, kept
            database.execute("INSERT INTO answers VALUES (?, ?, ?, ?, NULL, ?, ?)", row)
        self._delta, self._order = fixed

    def survivors(self, step: Step) -> list[str] | None:
        """Returns the sites whose sum this site has agreed to unmask in a round."""
        found = self._one(f"SELECT survivors FROM answers WHERE {_AT}", *step)
        return json.loads(found[0]) if found and found[0] else None

    def confirm(self, step: Step, survivors: Sequence[str]) -> None:
        """Records a round's survivors. Two sums over other sites would give away the difference."""
        if step.number != self.last(*step[:2]) or self.survivors(step) not in (None, [*survivors]):
            raise Refusal(Reason.ANSWERED, f"Round {step.number} had other survivors.")
        with self._database as database:
            values = json.dumps(survivors), *step
            database.execute(f"UPDATE answers SET survivors = ? WHERE {_AT}", values)

    def check(self, under: Filter, cost: Curve) -> None:
        spent, more = self._one("SELECT total(divergence) FROM runs")[0], cost[under.order]
        if math.isnan(more) or more < 0 or (more and not under.allows(spent + more, self._budget)):
            before, after = (format_epsilon(round_up(under.epsilon(spent + x))) for x in (0, more))
            raise Refusal(
                Reason.BUDGET,
                f"It would take epsilon from {before} to {after} at delta {under.delta:g}, and "
                f"--budget is {self._budget}.",
            )

    def _one(self, query: str, *values: object) -> tuple:
        return self._database.execute(query, values).fetchone()


_AT = "run = ? AND part = ? AND number = ?"


@contextlib.contextmanager
def _connected(path: Path, may_create: bool) -> Iterator[sqlite3.Connection]:
    try:
        connection = sqlite3.connect(path, timeout=60, check_same_thread=False)
        with contextlib.closing(connection) as database:
            version = database.execute("PRAGMA user_version").fetchone()[0]
            is_new = not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
            if is_new and may_create:
                database.executescript(
                    f"BEGIN; {_TABLES} PRAGMA user_version = {_FORMAT};"
                    f"INSERT INTO site (secret) VALUES (x'{secrets.token_hex(32)}'); COMMIT;"
                )
            elif version != _FORMAT:
                raise sqlite3.DatabaseError(f"its format is {version}, and not {_FORMAT}")
            # With a journal that is deleted, only EXTRA makes a commit outlast a power cut.
            database.execute("PRAGMA synchronous = EXTRA")
            yield database
    except sqlite3.Error as error:
        raise UserError(
            f"The ledger {path} cannot be used: {error}. Do not delete it: it is the only record "
            "of what this site has spent."
        ) from None
