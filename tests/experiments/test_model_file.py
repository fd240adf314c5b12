"""A damaged model, profile or plan is refused by name."""

import re

import numpy as np
import pytest
import safetensors.numpy
from small_fleets import as_frame, make_federation, same_tensors

import securefed

TODAY = as_frame(make_federation().fleets["plant-0"].test[:1])


def flips(path, bits):
    """Puts each flipped version of a file in place in turn."""
    content = path.read_bytes()
    for bit in bits:
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        yield
    path.write_bytes(content)


def sample(path, count):
    return np.random.default_rng(0).choice(8 * path.stat().st_size, count, replace=False).tolist()


@pytest.mark.parametrize("name", ["model", "profile"])
def test_any_flipped_bit_is_refused_and_the_file_is_plain_safetensors(name, tmp_path):
    result = securefed.run(make_federation(), rounds=1, hidden=2, out=tmp_path)
    path = tmp_path / f"clients/plant-0/{name}.safetensors"
    # The first bytes hold the header's length and the key that marks the file as having a checksum.
    for _ in flips(path, [*sample(path, 200), *range(8 * 24)]):
        with pytest.raises(securefed.InputError, match=f"^{re.escape(str(path))} is damaged"):
            securefed.load(tmp_path, "plant-0")
    stored = safetensors.numpy.load_file(path.with_stem("model"))
    assert same_tensors(stored, result.predictors["plant-0"].learnt)


def test_a_plan_may_change_its_comments_but_not_its_values(tmp_path):
    expected = securefed.run(make_federation(), rounds=1, out=tmp_path).predictors["plant-0"].predict(TODAY)
    path = tmp_path / "plan.toml"
    text = path.read_text()
    path.write_text(f"# Checked.\n{text}", newline="\r\n")
    assert securefed.load(tmp_path).predict(TODAY).equals(expected)
    path.write_text(text.replace("horizon = 30", "horizon = 70"))
    with pytest.raises(securefed.InputError, match=r"plan\.toml is damaged, changed"):
        securefed.load(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options", [{"model": "trend", "hidden": 2}, {"model": "gbdt", "depth": 2, "features": "thesis"}]
)
def test_a_flip_in_a_model_of_format_1_gives_no_traceback(options, tmp_path):
    result = securefed.run(make_federation(), rounds=2, intervals=False, out=tmp_path, **options)
    path = tmp_path / "clients/plant-0/model.safetensors"
    safetensors.numpy.save_file(result.predictors["plant-0"].learnt, path)
    refused = 0
    for _ in flips(path, sample(path, 200)):
        try:
            model = securefed.load(tmp_path, "plant-0")
        except securefed.InputError as error:
            refused += str(path) in str(error)
        else:
            assert model.predict(TODAY, explain=True)["rul"].notna().all()
    assert refused > 50
