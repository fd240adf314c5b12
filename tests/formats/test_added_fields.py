"""A later version will have more settings. This one is made from a copy of the source."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pydantic import create_model

import securefed
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.manifest import Manifest

TABLES = {
    "protocol/aggregation.py": ["Aggregation"],
    "learning/settings.py": ["TrainingSettings", "Privacy"],
    "rul/plan.py": ["Data", "Member", "Host", "Plan"],
    "rul/training.py": ["Training"],
    "embedding/configurations.py": ["ModuleConfiguration"],
}
MEMBERS = {name: securefed.Identity.generate().public for name in "abc"}


def test_the_archives_open_after_every_table_has_gained_fields(tmp_path):
    later = shutil.copytree(Path(securefed.__file__).parent, tmp_path / "src" / "securefed")
    for file, names in TABLES.items():
        source = (later / file).read_text()
        for name in names:
            fields = f"    {name.lower()}_note: str | None = None\n    {name.lower()}_level: int = 7\n"
            heading = rf'^class {name}\(\w+\):\n(    """.*?"""\n)?'
            source, count = re.subn(heading, rf"\g<0>{fields}", source, flags=re.MULTILINE | re.DOTALL)
            assert count == 1
        (later / file).write_text(source)
    script = (
        "import sys, pytest, securefed; assert 'plan_level' in securefed.Plan.model_fields; "
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    arguments = [str(Path(__file__).with_name("test_formats.py")), "-q", f"--basetemp={tmp_path / 'runs'}"]
    tests = subprocess.run(
        [sys.executable, "-c", script, *arguments, "-p", "no:cacheprovider"],
        env=os.environ | {"PYTHONPATH": str(later.parent)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert tests.returncode == 0, tests.stdout + tests.stderr


def test_an_added_setting_is_signed_once_it_leaves_its_default():
    later = create_model("LaterRules", __base__=Aggregation, level=(int, 7))
    assert later(level=7).signed_json() == Aggregation().signed_json()
    assert later(level=8).signed_json() == Aggregation().signed_json()[:-1] + b',"level":8}'


def test_a_manifest_keeps_the_bytes_that_were_signed():
    document = Manifest(Aggregation(), MEMBERS).document.replace(b'"cohorts":1,', b" ")
    assert Manifest.parse(document).document == document
    assert Manifest.parse(document).rules == Aggregation()


def test_an_agreement_signs_what_is_trained_and_what_is_frozen():
    def drafted(*, stays):
        module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout())
        module.load_state_dict({name: torch.ones_like(own) for name, own in module.state_dict().items()})
        module[1].requires_grad_(False)
        return securefed.Agreement.draft(module.train(not stays), MEMBERS)

    terms = securefed.Agreement.from_bytes(drafted(stays=True).to_bytes()).configuration
    assert (terms.trainable, terms.frozen) == (("0.weight", "0.bias"), ("1",))
    assert drafted(stays=False).configuration.frozen == ()
    assert drafted(stays=False).fingerprint != drafted(stays=True).fingerprint


@pytest.mark.parametrize("module", [None, torch.nn.Linear, {"weight": torch.ones(1)}, torch.relu])
def test_an_agreement_needs_a_module(module):
    with pytest.raises(securefed.InputError, match=r"must be an instance of torch\.nn\.Module, not"):
        securefed.Agreement.draft(module, MEMBERS)
