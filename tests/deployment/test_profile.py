"""A deployed site keeps the profile of its own records."""

import pandas as pd
import pytest
from deployments import Deployment

import securefed


@pytest.mark.filterwarnings("ignore:.*too few for epsilon")
def test_a_sites_model_knows_a_late_start(tmp_path):
    deployment = Deployment(tmp_path, epsilon=3, hidden=2, rounds=2)
    deployment.run_here()
    rows = pd.read_csv(tmp_path / "plant-0-test.csv").groupby("unit").tail(10)
    with pytest.warns(UserWarning, match="late start"):
        assert securefed.load(deployment.folder("plant-0")).predict(rows)["rul"].isna().all()
