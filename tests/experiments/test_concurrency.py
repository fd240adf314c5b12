"""Runs, predictions, sums and reports in threads and under an event loop."""

import asyncio
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
import torch
from small_fleets import as_frame, make_federation

import securefed
from securefed.quiet import ignoring_warnings

OPTIONS = [{"seed": 1}, {"seed": 2, "model": "lstm", "hidden": 4}, {"model": "cox", "strategy": "central"}]


def host_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
    return generators, torch.get_num_threads(), list(warnings.filters), matplotlib.rcParams.copy(), sys.stdout


def test_threads_under_an_event_loop_give_what_they_give_in_turn(tmp_path):
    federation = make_federation()
    as_frame(federation.fleets["plant-0"].test).to_excel(tmp_path / "today.xlsx", index=False)

    def work(number, name):
        out = tmp_path / f"{name}-{number}"
        securefed.run(federation, rounds=3, out=out, progress=True, **OPTIONS[number])
        rul = securefed.load(out).predict(tmp_path / "today.xlsx")["rul"]
        figures = [part.partition('"')[0] for part in (out / "report.html").read_text().split("base64,")[1:]]
        return list(rul), figures, list(securefed.secure_sum([[number, 1.0]] * 3).total)

    async def in_turn():
        return [work(number, "alone") for number in range(len(OPTIONS))]

    async def at_once():
        return await asyncio.gather(*(asyncio.to_thread(work, n, "thread") for n in range(len(OPTIONS))))

    expected, before = asyncio.run(in_turn()), host_state()
    assert asyncio.run(at_once()) == expected
    assert host_state() == before


def test_overlapping_blocks_of_silence_leave_the_filters_as_they_were():
    before, first, second = list(warnings.filters), ignoring_warnings("a"), ignoring_warnings("b")
    first.__enter__(), second.__enter__()
    with pytest.warns(UserWarning, match="the host's"):
        warnings.warn("the host's", stacklevel=1)
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert warnings.filters == before


def test_of_two_runs_into_one_folder_one_is_refused(tmp_path, monkeypatch):
    barrier, entries = threading.Barrier(2, timeout=60), type(tmp_path).iterdir

    def both_find_it_empty(folder):
        found = list(entries(folder))
        if folder == tmp_path:
            barrier.wait()
        return iter(found)

    monkeypatch.setattr(type(tmp_path), "iterdir", both_find_it_empty)
    options = {"rounds": 1, "strategy": "central", "out": tmp_path}
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(securefed.run, make_federation(), seed=seed, **options) for seed in (0, 1)]
    assert sorted("already holds files" in str(run.exception()) for run in runs) == [False, True]
