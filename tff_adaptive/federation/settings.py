"""The settings of the federation's commands."""

import dataclasses
from typing import Any

from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Settings, setting

OWN_NOISE, SHARED_NOISE, NO_NOISE = GUARANTEES = ("own_noise", "shared_noise", "no_noise")
_SAME_AS_DATA = ("sheet", "ignore_columns", "test_fraction", "split_seed")


@dataclasses.dataclass(frozen=True)
class InitSettings(Settings):
    """init:"""

    server: str | None = setting(None, "HOST:PORT, at which the others will reach the server.")
    sites: tuple[str, ...] = setting((), "The sites' names.")
    output_dir: str | None = setting(None, "A new folder for the kits, or for the demo's files.")


@dataclasses.dataclass(frozen=True)
class KitSettings(Settings):
    """server, site and status:"""

    kit: str | None = setting(None, "This party's folder from init.")
    listen: str | None = setting(
        None, "HOST:PORT for the server to listen at, if that is not where others reach it."
    )
    ledger: str | None = setting(
        None,
        "With a new kit, the ledger.sqlite of the old one, which says what the site has spent.",
    )


@dataclasses.dataclass(frozen=True)
class SiteSettings(Settings):
    """site:"""

    data: str | None = setting(None, "This site's file.")
    budget: float | None = setting(None, "The most epsilon that all runs may spend.", above=0)
    delta: float | None = setting(
        None,
        "The budget's delta, which the first release fixes. By default 1e-05, or a tenth of 1 / "
        "units if that is smaller.",
        above=0,
        below=1,
    )
    privacy_unit: str = setting(
        "example", "What the budget protects: each row (example), or a column that names a person."
    )
    accept: str = setting(
        OWN_NOISE,
        "The weakest guarantee to accept. shared_noise relies on the other sites' shares of the "
        "noise. no_noise gives up the guarantee, and takes no --budget.",
        choices=GUARANTEES,
    )
    colluding_sites: int = setting(
        0,
        "Shared noise must keep to the budget even if this many sites side with the server.",
        at_least=0,
    )
    allow: tuple[str, ...] = setting(
        (), "The code that a run may use, such as FILE.py:function, hf:NAME or loss:huber."
    )
    clear_error: bool = setting(False, "Release again, after an error on this site's rows.")
    schema: str | None = setting(
        None,
        "Check the file against this schema at once, and accept no run that reads it otherwise.",
    )
    sheet: str | None = setting(None, "The sheet to read, if the file is a workbook.")
    ignore_columns: tuple[str, ...] = setting((), "Columns that no run may read.")
    test_fraction: float = setting(
        DataSettings.test_fraction,
        "The share of units to hold out for this site's own scores, if the file marks no splits.",
        above=0,
        below=1,
    )
    split_seed: int = setting(DataSettings.split_seed, "Decides which those are.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise UserError("A site needs --data, its own file.")
        if self.privacy_unit == "client":
            raise UserError("--privacy_unit must be example, or the column that names a person.")
        if (self.budget is None) != (self.accept == NO_NOISE):
            raise UserError(
                "A site needs --budget, the most epsilon that all runs together may spend."
                if self.budget is None
                else "--accept=no_noise lets a run spend without limit. Leave out it or --budget."
            )

    def for_reading(self) -> DataSettings:
        names = ("data", "privacy_unit", *_SAME_AS_DATA)
        given: dict[str, Any] = {name: getattr(self, name) for name in names}
        return DataSettings(**given)
