"""A site's own data, checked against the plan before the site joins."""

from pathlib import Path

from securefed.deployment.site import Site, within
from securefed.errors import InputError
from securefed.rul.data.federations import load_federation
from securefed.rul.data.own import read_site
from securefed.rul.fleet import Fleet
from securefed.rul.plan import Plan


def read_fleet(plan: Plan, site: Site, home: Path) -> Fleet:
    """The assets that the `site` file names, read as the `plan` says. Its paths start from `home`."""
    source = site.data
    if source.dataset:
        folder = within(home, source.folder) if source.folder else None
        federation = load_federation(source.dataset, data=folder, devices=source.devices)
        for key, value in federation.plan.data:
            if key not in ("horizon", "credit") and getattr(plan.data, key) != value:
                raise InputError(f"the plan's data.{key} must be {value!r} for {source.dataset}")
        if (name := source.client or site.name) not in federation.fleets:
            raise InputError(
                f"data.client: {source.dataset} has {', '.join(federation.fleets)}, not {name!r}"
            )
        return federation.fleets[name]
    if not source.train:
        raise InputError('the site file names no data: put train = "<path>" under [data]')
    sources = {part: within(home, path) for part, path in source.paths.items()}
    return read_site(sources, plan.data, source.form, site.name)[0]
