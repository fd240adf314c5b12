import io
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest
from small_fleets import as_frame, make_federation

import securefed
from securefed.cli.main import execute


def test_run_ends_with_a_table_and_a_report_in_a_new_folder_each_time(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/mosfet-sim-1").mkdir(parents=True)
    assert execute(["run", "mosfet-sim", "--epsilon", "3", "--rounds", "2"]) == 0
    output = capsys.readouterr().out
    assert all(words in output for words in ("simulated data", "RMSE", "mean", "epsilon 3 and delta 1e-05"))
    assert (tmp_path / "runs/mosfet-sim-2/report.html").is_file()


def test_sweep_takes_lists(tmp_path, capsys):
    options = [
        "--epsilon",
        "8, inf",
        "--strategy",
        "fedavg,fedper",
        "--rounds",
        "1",
        "--seeds",
        "1",
        "--jobs",
        "1",
    ]
    assert execute(["sweep", "mosfet-sim", *options, "--no-baselines", "--out", str(tmp_path)]) == 0
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 4
    assert "strategy fedper" in capsys.readouterr().out


def test_predict_prints_csv_in_which_names_stay_text(tmp_path, capsys):
    federation = make_federation()
    securefed.run(federation, rounds=1, out=tmp_path / "run")
    names = ["=1+1", 'a,"b"', "007"]
    assets = [
        replace(asset, name=name)
        for asset, name in zip(federation.fleets["plant-0"].test, names, strict=True)
    ]
    as_frame(assets).to_csv(tmp_path / "new.csv", index=False)
    assert execute(["predict", str(tmp_path / "run"), str(tmp_path / "new.csv")]) == 0
    table = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"asset": str})
    assert list(table) == ["asset", "time", "rul", "low", "high"]
    expected = dict(zip(["'=1+1", 'a,"b"', "007"], map(len, assets), strict=True))
    assert dict(zip(table["asset"], table["time"], strict=True)) == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run mosfet-sim --epsilon 0", "epsilon"),
        ("run mosfet-sim --epsilon nan", "epsilon"),
        ("run mosfet-sim --epsilon three", "--epsilon"),
        ("run mosfet-sim --delta 1e-6", "without epsilon"),
        ("run mosfet-sim --rounds 0", "rounds"),
        ("run mosfet-sim --model resnet", "resnet"),
        ("run mosfet-sim --strategy fedsgd", "fedsgd"),
        ("run mosfet-sim --aggregation none", "none"),
        ("run mosfet-sim --colluders 3", "colluders"),
        ("run mosfet-sim --dropouts 1", "accept_exposure"),
        ("run mosfet-sim --epsilon 3 --assets 2", "privacy.assets"),
        ("run mosfet-sim --epsilon 3 --features fleet", "fleet statistics"),
        ("run mosfet-sim --epsilon 3 --trust distributed --local-steps 2", "local_steps"),
        ("run mosfet-sim --clients 999", "clients"),
        ("run mosfet-sim --epsilom 3", "--epsilom"),
        ("run turbofun", "turbofun"),
        ("sweep mosfet-sim", "epsilon"),
        ("sweep mosfet-sim --epsilon 1;3", "commas"),
        ("predict nowhere new.csv", "not a finished run"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert execute(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_help_loads_no_heavy_library():
    code = (
        "import sys; from securefed.cli.main import execute; execute(['run', '--help']);"
        "sys.exit(sorted({'torch', 'flwr', 'numpy', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "--epsilon" in finished.stdout
