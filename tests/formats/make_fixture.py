"""Pack one small example of all that this version stores: python tests/formats/make_fixture.py ARCHIVE

Run it once for each new format version. An archive that a release has shipped never changes.
The fleets are simulated, and the keys in the archive protect nothing.
"""

import sys
import tarfile
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import pandas as pd
from deployments import Deployment
from stored import EMBEDDED_ROUNDS, MODELS, SWEEP, embedded_parties, exchange, small_module

import securefed
from securefed.deployment.plan import read_plan


def deployed_runs():
    """One that finished and one that is paused, on the same ledgers."""
    deployment = Deployment(Path(), epsilon=3, hidden=2, rounds=2)
    for name, exchanges in (("finished", None), ("paused", 3)):
        deployment.plan = deployment.write_plan(Path(f"{name}.toml"), {"name": name}, epsilon=3, hidden=2)
        deployment.plan.write_text(read_plan(deployment.plan).to_toml())
        deployment.run_here(exchanges)


def simulated_runs():
    predictions = {}
    for model, options in MODELS.items():
        securefed.run(
            "plan.toml", model=model, rounds=2, epsilon=float("inf"), out=f"runs/{model}", **options
        )
        predictions[model] = securefed.load(f"runs/{model}", "plant-0").predict(
            "plant-0-test.csv", every_row=True
        )["rul"]
        origin = Path(f"runs/{model}/origin.json")
        origin.write_text(origin.read_text().replace(f"{Path.cwd()}/", ""))
    pd.DataFrame(predictions).to_csv("predictions.csv", index=False)
    securefed.audit("runs/trend", simulate=False)
    securefed.sweep("plan.toml", out="sweep", **SWEEP)


def embedded_run():
    Path("embedded").mkdir()
    identities = {name: securefed.Identity.generate() for name in "abc"}
    for name, identity in identities.items():
        identity.save(f"embedded/{name}.pem")
    members = {name: identity.public for name, identity in identities.items()}
    agreement = securefed.Agreement.draft(small_module(), members, rounds=EMBEDDED_ROUNDS)
    Path("embedded/agreement").write_bytes(agreement.to_bytes())
    with embedded_parties() as (coordinator, clients):
        while coordinator.round < 2:
            exchange(coordinator, clients)


def without_pictures_or_owners(member):
    if member.name.endswith((".html", ".png", ".pdf")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # that the fleets are too small for their epsilon
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        chdir(scratch),
    ):
        deployed_runs()
        simulated_runs()
        embedded_run()
        archive.add(".", filter=without_pictures_or_owners)
