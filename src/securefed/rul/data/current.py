"""Today's records for a trained model, read in the form that its sites' training had."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from securefed.errors import InputError
from securefed.rul.data.assets import Notes, read_assets
from securefed.rul.data.files import EXCEL
from securefed.rul.data.sources import Source
from securefed.rul.fleet import Asset
from securefed.rul.plan import Data
from securefed.rul.site_tables import SIDE_TABLES, Form, SiteTables


def read_current(
    source: Source,
    given: Mapping[str, Source | None],
    data: Data,
    sites: Sequence[SiteTables],
    *,
    whole: bool,
) -> tuple[list[Asset], Notes]:
    """The assets in `source`, and notes for their owner.

    Args:
        source: the readings, or a folder that holds a site's tables under their names in training.
        given: side tables by their key. One that is None is looked for beside the readings.
        data: the plan's table.
        sites: the tables of each site that the model serves.
        whole: the user vouches that each record starts when its asset was new.
    """
    beside = {side: table for side, table in given.items() if table is not None}
    notes = []
    if isinstance(source, str | Path):
        source = _readings_in(Path(source), sites)
        sites = [site for site in sites if site.train == source.name] or sites
        for side in SIDE_TABLES:
            paths = set()
            for site in sites:
                name = getattr(site, side)
                if name and name != site.train:
                    paths |= {source / name, source.parent / name} - {source}
                elif name and source.suffix.lower() in EXCEL:  # It was a sheet beside the readings.
                    paths.add(source)
            if side not in beside and len(found := [path for path in paths if path.exists()]) == 1:
                beside[side] = found[0]
                notes.append(f"took the {side} from {found[0]}")
    for side in ("failures", "repairs"):
        if (
            side not in beside
            and not whole
            and sites
            and all(getattr(site, side) is not None for site in sites)
        ):
            raise InputError(
                "the model counts age from an asset's last repair or failure, "
                f"and had a table of {side} in training: give it with --{side} ({side}= in Python), "
                "or --whole-histories if there were none"
            )
    assets, more = read_assets(source, data, role="predict", beside=beside, form=_common_form(sites))
    return assets, (*notes, *more)


def _readings_in(path: Path, sites: Sequence[SiteTables]) -> Path:
    inside = {path / site.train for site in sites if site.train and site.paths.keys() & set(SIDE_TABLES)}
    found = [own for own in inside if own.exists()]
    return found[0] if len(found) == 1 else path


def _common_form(sites: Sequence[SiteTables]) -> Form:
    """What the sites' forms agree on. A file that shows its own form needs none of the rest."""
    common: dict[str, Any] = {}
    for name in Form.model_fields:
        values = [getattr(site.form or Form(), name) for site in sites]
        if name == "time_scale":
            values = [value or 1 for value in values]
        if name in ("time_scale", "missing") and any(value != values[0] for value in values):
            raise InputError(
                f"the sites differ in their form's {name}: name the site with --client, or in `load`"
            )
        known = [value for value in values if value is not None]
        if known and (name == "until" or all(value == known[0] for value in known)):
            common[name] = known[0]
    return Form(**common)
