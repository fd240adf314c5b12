"""Federations by name or by plan file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from securefed.errors import InputError
from securefed.rul.data import mosfet_nasa, mosfet_sim, turbofan
from securefed.rul.fleet import Federation
from securefed.rul.plan import Plan

BUILT_IN: dict[str, tuple[Any, tuple[str, ...]]] = {
    "turbofan": (turbofan.load, ("data", "subset")),
    "mosfet-sim": (mosfet_sim.load, ("devices",)),
    "mosfet-nasa": (mosfet_nasa.load, ("data",)),
}


def load_federation(
    source: str | Path | Plan,
    *,
    data: Path | None = None,
    subset: str | None = None,
    devices: int | None = None,
    frames: Mapping[str, Any] | None = None,
) -> Federation:
    """A built-in federation by its name, or the one that a plan describes.

    `frames` gives clients of a plan a DataFrame, a pair (train, test) or a dict of tables, for their files.
    """
    options = {"data": data and Path(data), "subset": subset, "devices": devices, "frames": frames}
    given = {option: value for option, value in options.items() if value is not None}
    if isinstance(source, str) and source in BUILT_IN:
        load, accepted = BUILT_IN[source]
        _refuse_others(given, accepted, source)
        return load(**given)
    if not isinstance(source, Plan) and not Path(source).is_file():
        raise InputError(f"{source} is neither a plan file nor one of {', '.join(BUILT_IN)}")
    _refuse_others(given, ("frames",), "a plan")
    from securefed.rul.data.own import load_plan  # pandas, which the built-in federations do without

    if isinstance(source, Plan):
        return load_plan(source, Path(), frames or {})
    return load_plan(Plan.read(Path(source)), Path(source).parent, frames or {})


def _refuse_others(given: Mapping[str, Any], accepted: tuple[str, ...], source: str) -> None:
    for option in given:
        if option not in accepted:
            raise InputError(f"the option {option} does not apply to {source}")
