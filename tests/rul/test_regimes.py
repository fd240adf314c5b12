"""Each regime has statistics of its own, and each gap is filled from its own regime."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from small_fleets import same_tensors, sum_to_the_end

import securefed
from securefed.learning import union
from securefed.learning.moments import Moments
from securefed.rul.data.assets import read_assets
from securefed.rul.features.fleet_scaled import fleet_moments, z_scores

DATA = {
    "asset": "u",
    "time": "t",
    "horizon": 50,
    "features": ["s"],
    "regime": ["mode"],
    "ends_in_failure": True,
}
PLAN = securefed.Plan.parse({"data": DATA, "clients": [{"name": name} for name in "abc"]})


def table(modes, rows=2000):
    """Readings of 100 times the regime's number, with noise of deviation 1."""
    mode, row = np.resize(modes, rows), np.arange(rows)
    readings = 100.0 * mode + np.random.default_rng(0).normal(size=rows)
    return pd.DataFrame(
        {"u": row // 200, "t": row % 200, "mode": [f"recipe {m}" for m in mode], "s": readings}
    )


def assets_of(modes):
    return read_assets(table(modes), PLAN.data, role="train")[0]


def test_named_regimes_stay_apart_within_and_across_sites_and_restarts():
    fleets = [assets_of(range(first, first + 100)) for first in (0, 80, 160)]
    codes = np.unique(np.concatenate([asset.regime for fleet in fleets for asset in fleet]))
    assert len(set(codes % 4096)) < len(codes) == 260

    def restarted(learners):
        fresh = [fleet_moments(PLAN, fleet) for fleet in fleets]
        for old, new in zip(learners, fresh, strict=True):
            new.restore(old.save())
        return fresh

    fitted = sum_to_the_end([fleet_moments(PLAN, fleet) for fleet in fleets], restarted)[0].export()
    assert sorted(np.rint(fitted["mean"][:, 0] / 100)) == list(range(260))
    assert fitted["deviation"].max() < 2
    assert z_scores(fleets[2][0], fitted).std() == pytest.approx(1, abs=0.15)


def test_more_combinations_of_bins_than_4096_stay_apart():
    bins = {"x": list(range(100)), "y": list(range(100))}
    plan = securefed.Plan.parse(
        {"data": DATA | {"regime": ["x", "y"], "bins": bins}, "clients": [{"name": "a"}]}
    )
    rows = table([0, 1]).assign(x=[-1, 39] * 1000, y=[-1, 55] * 1000)  # the codes 0 and 4096
    (moments,) = sum_to_the_end([fleet_moments(plan, read_assets(rows, plan.data, role="train")[0])])
    assert list(moments.export()["mean"][:, 0].round()) == [0, 100]


def test_the_union_is_exact_up_to_its_limit_and_refused_beyond():
    codes = np.random.default_rng(0).integers(2**63, size=union.MAX_CODES + 1)
    total = 999 * union.encode(codes[:3000], "regimes") + union.encode(codes[2000:-1], "regimes")
    np.testing.assert_array_equal(union.decode(total, "regimes"), np.sort(codes[:-1]))
    with pytest.raises(securefed.RunError, match=r"too many regimes.*4,096"):
        union.decode(total + union.encode(codes[-1:], "regimes"), "regimes")
    with pytest.raises(securefed.InputError, match="4,097 regimes"):
        union.encode(codes, "regimes")


def test_a_run_of_format_1_goes_on_with_the_rows_that_it_began_with():
    fleet = assets_of(range(3))
    columns = (np.concatenate([getattr(asset, name) for asset in fleet]) for name in ("sensors", "regime"))
    earlier = Moments(next(columns), next(columns) % 4096, 4096)
    earlier.absorb(earlier.contribute())
    resumed = fleet_moments(PLAN, fleet)
    resumed.restore(safetensors.numpy.save(earlier.export()))
    assert same_tensors(sum_to_the_end([resumed])[0].export(), sum_to_the_end([earlier])[0].export())


@pytest.mark.parametrize("features", ["fleet", "rises"])
def test_an_unknown_regime_gives_no_number_and_no_name_reaches_the_coordinator(tmp_path, features):
    frames = {name: table([number, 3], 600) for number, name in enumerate("abc")}
    securefed.run(PLAN, frames=frames, features=features, rounds=1, transcript="all", out=tmp_path)
    assert b"recipe" not in (tmp_path / "coordinator/transcript.sqlite").read_bytes()
    rows = pd.concat([table([1, 2], 50), table([3, 4], 50).assign(u=1)])
    with pytest.warns(UserWarning, match="asset '1': unknown regime.* at t 1;"):
        assert list(securefed.load(tmp_path, "a").predict(rows)["rul"].isna()) == [False, True]


def test_a_gap_takes_the_reading_before_in_its_own_regime():
    rows = table([0, 1], 6).assign(s=[1, np.nan, 2, 101, np.nan, np.nan])
    ((asset,), notes) = read_assets(rows, PLAN.data, role="train")
    np.testing.assert_array_equal(asset.sensors[:, 0], [1, np.nan, 2, 101, 2, 101])
    assert notes[0].startswith("filled 2 gaps")
