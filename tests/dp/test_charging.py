"""A client and its ledger, when the client is killed or runs twice."""

import shutil

import pytest
from summing import Sites, Summer, statement

from securefed.dp.events import Gaussian
from securefed.dp.ledger import Ledger, Policy
from securefed.files import client_folder
from securefed.protocol import refusals
from securefed.protocol.aggregation import Aggregation
from securefed.protocol.client import ProtocolClient
from securefed.protocol.learner import Query, Segment

QUERY = Query("step", (Segment(5, 4.0),), Gaussian(20.0), 1.0, distributed=True)


class Killed(BaseException):
    pass


def sites_with_ledgers(folder, rules):
    return Sites(folder, rules, ledger=lambda name: Ledger(folder / f"{name}.ledger", Policy(8)), query=QUERY)


def test_two_copies_of_a_client_cannot_both_upload_for_one_charge(tmp_path):
    sites = sites_with_ledgers(tmp_path, Aggregation())
    request = sites.until(1, "upload")["c0"]
    copied = shutil.copytree(client_folder(tmp_path, "c0"), tmp_path / "standby")

    def standby():
        learner = Summer(1, query=QUERY)  # as if training were not repeatable
        return ProtocolClient(
            sites.manifest, sites.identities["c0"], learner, folder=copied, ledger=sites.ledger("c0")
        )

    with standby() as twin:
        assert statement(sites.clients["c0"].handle(request), sites.manifest).kind == "upload"
        assert statement(twin.handle(request), sites.manifest).kind == "stop"
        assert isinstance(twin.error, refusals.SecondUpload)
    with standby() as twin:
        assert statement(twin.handle(request), sites.manifest).kind == "stop"


def test_a_step_whose_upload_never_left_is_charged_before_the_client_goes_on(tmp_path, monkeypatch):
    """The step is in the learner's saved state, such as a personal head, and so in all later uploads."""
    sites = sites_with_ledgers(tmp_path, Aggregation(dropouts=1))
    requests = sites.until(1, "upload")

    def die(ledger, run, round, *_):
        if round == 1:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Ledger, "charge", die)
        sites.clients["c0"].handle(requests.pop("c0"))
    for name, request in requests.items():
        sites.coordinator.receive(sites.clients[name].handle(request))
    assert sites.coordinator.move_on()
    sites.restart("c0")
    sites.until()
    assert sites.learners["c0"].contributions == len(sites.ledger("c0").entries()) == 3
