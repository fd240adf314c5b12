"""Where a site's tables are, and how they are written. No other party signs or obeys these settings."""

from datetime import datetime
from typing import Literal

from pydantic import Field, NaiveDatetime, field_validator

from securefed.learning.settings import Table

type SideTable = Literal["failures", "repairs", "attributes", "events"]

SIDE_TABLES: tuple[SideTable, ...] = ("failures", "repairs", "attributes", "events")
DAY_FIRST, MONTH_FIRST, NO_DATES = "day-first", "month-first", "none"
ISO_WEEKS = "%G%V"  # which `strptime` takes only with a day of the week


class Form(Table):
    """A `form` table: what a site's files cannot show by themselves. docs/files.md describes each key."""

    decimal: Literal[".", ","] | None = None
    dates: str | None = None
    header: tuple[str, ...] | None = Field(default=None, min_length=1)
    long: tuple[str, str] | None = None  # the columns with a sensor's name and its reading
    missing: tuple[float | str, ...] | None = Field(default=None, max_length=100)
    time_scale: float | None = Field(default=None, ge=1e-12, le=1e12)
    until: NaiveDatetime | None = None
    clock: str | None = None  # the column with the time of day, where the time column has only the date
    whole_days: tuple[Literal["failures", "repairs"], ...] | None = None  # tables that give only the day
    rename: dict[Literal["train"] | SideTable, dict[str, str]] | None = None

    @field_validator("dates")
    @classmethod
    def _check_dates(cls, dates: str | None) -> str | None:
        if dates not in (None, DAY_FIRST, MONTH_FIRST, NO_DATES, ISO_WEEKS):
            try:
                is_pattern = datetime.strptime(datetime(2024, 12, 1).strftime(dates), dates).year == 2024
            except ValueError:
                is_pattern = False
            if not is_pattern:
                raise ValueError(f"give {DAY_FIRST}, {MONTH_FIRST}, {NO_DATES} or a pattern such as %d%m%Y")
        return dates


class SiteTables(Table):
    """The paths of one site's tables, and their form."""

    train: str | None = None
    test: str | None = None
    failures: str | None = None
    repairs: str | None = None
    attributes: str | None = None
    events: str | None = None
    form: Form | None = None

    @property
    def time_scale(self) -> float:
        """One step of the site's time column, in the horizon's unit."""
        return (self.form and self.form.time_scale) or 1.0

    @property
    def paths(self) -> dict[str, str]:
        """The paths that are given, by their key."""
        return {name: path for name in ("train", "test", *SIDE_TABLES) if (path := getattr(self, name))}


NO_TABLES = SiteTables()
