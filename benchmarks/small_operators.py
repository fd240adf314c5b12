"""Joining at epsilon 3, beside each model trained alone without privacy: python benchmarks/small_operators.py

The turbofan engines are dealt out to 50 simulated clients. Figures are mean test RMSE over 5 seeds.
"""

import numpy as np

import securefed
from securefed.rul.data.federations import load_federation

ALONE = {f"{model}, alone": {"model": model, "strategy": "local"} for model in ("lifetime", "gbdt", "forest")}

turbofan = load_federation("turbofan")
for name, options in {"lifetime, joined at epsilon 3": {"epsilon": 3}, **ALONE}.items():
    errors = [
        securefed.run(turbofan, clients=50, seed=seed, evidence=False, **options).metrics["mean"]["rmse"]
        for seed in range(5)
    ]
    print(f"{name:32}{np.mean(errors):6.2f}  from {min(errors):.2f} to {max(errors):.2f}", flush=True)
