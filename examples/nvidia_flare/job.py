"""Linear regression at three simulated sites, in FLARE's simulator: python
examples/nvidia_flare/job.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from nvflare import FedJob
from secure_average import TASK, SecureController, SecureExecutor

import securefed

NAMES = ("north", "south", "west")


def main(root):
    identities = {name: securefed.Identity.generate() for name in NAMES}
    members = {name: identity.public for name, identity in identities.items()}
    agreement = securefed.Agreement.for_arrays({"weights": np.zeros(4)}, members, rounds=2).to_bytes()
    job, random = FedJob(name="securefed", min_clients=len(NAMES)), np.random.default_rng(0)
    for name, identity in identities.items():
        (home := root / name).mkdir(parents=True)
        identity.save(home / "identity.pem")
        (home / "agreement").write_bytes(agreement)
        x = random.normal(size=(200, 4))
        np.savez(home / "data.npz", x=x, y=x @ [1, 2, 3, 4] + 0.1 * random.normal(size=len(x)))
        job.to(SecureExecutor(str(home)), name, tasks=[TASK])
    (root / "agreement").write_bytes(agreement)
    job.to_server(SecureController(str(root / "agreement")))
    job.simulator_run(str(root / "workspace"), threads=len(NAMES))
    for name in NAMES:
        print(name, "has the weights", np.load(root / name / "model.npz")["weights"].round(1))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
