"""Extreme options and a full disk end in one line."""

import errno
import os
import resource
from pathlib import Path

import pytest
from small_fleets import make_federation

import securefed
from securefed.cli.main import execute


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--clients 2", "clients must be from 4 to 27"),
        ("--label-cap 1e300", "label_cap must lie within a factor of 1,000,000"),
        ("--label-cap 5e-324", "label_cap must lie within"),
        ("--epsilon 3 --sampling-rate 1e-300", "sampling_rate"),
        ("--model mlp --hidden 4096", "the limit is 33,554,432"),
        ("--model lstm --hidden 1500 --clients 27", "the limit for one process is 134,217,728"),
        ("--epsilon 3 --holdout 1e-300", "no asset at all to score"),
        ("--epsilon 3 --holdout 0.9999999", "no asset at all to train on"),
    ],
)
def test_an_extreme_option_is_refused_before_anything_is_written(options, cause, tmp_path, capsys):
    assert execute(["run", "mosfet-sim", "--rounds", "1", "--out", str(tmp_path), *options.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("last", ["origin.json", "model.safetensors", "report.html", "result.json"])
def test_a_disk_that_fills_at_any_file_leaves_no_result_or_one_with_its_models(last, tmp_path, monkeypatch):
    rename = Path.replace

    def fill_up(partial, path):
        if path.name == last:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(partial, path)

    monkeypatch.setattr(Path, "replace", fill_up)
    with pytest.raises(securefed.RunError, match=f"No space left.*{last}"):
        securefed.run(make_federation(), rounds=1, out=tmp_path)
    assert not list(tmp_path.rglob(".partial-*"))
    if last == "report.html":
        assert securefed.load(tmp_path).learnt
    else:
        with pytest.raises(securefed.InputError, match="not a finished run"):
            securefed.load(tmp_path)


def test_a_transcript_that_cannot_grow_ends_the_run_without_a_result(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    federation = make_federation()
    securefed.run(federation, rounds=1)  # the limit would also stop imports from writing their caches
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(securefed.RunError, match="disk"):
            securefed.run(federation, rounds=20, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not (tmp_path / "result.json").exists()
