"""Where a run's data came from, so that an audit can load the same fleets again."""

from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from securefed.errors import InputError
from securefed.files import write_atomically
from securefed.learning.settings import Table
from securefed.rul.data.federations import BUILT_IN, load_federation
from securefed.rul.fleet import Federation

ORIGIN = "origin.json"


class Origin(Table):
    """`source` is a built-in federation or a plan file, and None if the data was given from memory."""

    format: Literal[1] = 1
    source: str | None = None
    data: Path | None = None
    subset: str | None = None
    devices: int | None = None
    holdout: float | None = None

    @classmethod
    def of_run(cls, folder: Path) -> Origin:
        try:
            return cls.model_validate_json((folder / ORIGIN).read_bytes())
        except FileNotFoundError:
            return cls()
        except ValidationError as error:
            raise InputError(f"{folder / ORIGIN}: {error.errors()[0]['msg']}") from None

    def write(self, folder: Path) -> None:
        source = self.source if self.source in (None, *BUILT_IN) else str(Path(str(self.source)).resolve())
        absolute = self.model_copy(update={"source": source, "data": self.data and self.data.resolve()})
        write_atomically(folder / ORIGIN, absolute.model_dump_json(indent=2).encode())

    def load(self, name: str, data: Path | None = None) -> Federation:
        """The fleets before any split. `data` is a plan file with paths, or where a public data set lies."""
        source = self.source
        if data and data.suffix == ".toml":
            return load_federation(data)
        if data and source is None and name in BUILT_IN:
            source = name
        if source is None or (data and source not in BUILT_IN):
            raise InputError("no data is at hand: give --data a plan file that names each client's files")
        return load_federation(source, data=data or self.data, subset=self.subset, devices=self.devices)
