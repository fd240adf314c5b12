"""The one policy of every client that faces real peers, embedded or deployed."""

import json
from collections.abc import Collection
from typing import get_args

from securefed.dp.ledger import WITHOUT_DP, Allowance, Ledger, Policy, Terms
from securefed.errors import InputError
from securefed.learning.configuration import Configuration

IN_PYTHON = "pass allow={words}"
IN_SITE_FILE = "set policy.allow = {words} in the site file"


def check_policy(
    configuration: Configuration, allow: Collection[str], ledger: Ledger | None, *, remedy: str = IN_PYTHON
) -> Terms:
    """Refuse a run that takes a risk which `allow` does not name, and give its terms for the `ledger`.

    The ledger judges epsilon, delta and the unit. `remedy` says how the caller's user sets `allow`.
    """
    _check_words(allow)
    if ledger is not None and not isinstance(ledger, Ledger):
        raise InputError("ledger must be a securefed.Ledger, such as Ledger(path, Policy(cap=8))")
    if ledger:
        _check_words(ledger.policy.allow)
        allow = [*ledger.policy.allow, *allow]
    rules, private = configuration.aggregation, configuration.privacy is not None
    least = ledger.policy.colluders if ledger else Policy.colluders
    too_few = rules.scheme != "plain" and rules.colluders < least
    if too_few and least > 1:
        raise InputError(f"the plan has colluders = {rules.colluders}, and this site requires {least}")
    if ledger and ledger.policy.blind and not rules.is_blind:
        raise InputError(
            "the plan shows the sums to the coordinator, and this site's policy has blind = true"
        )

    risks: dict[Allowance, str] = {}
    if not private:
        risks["no-dp"] = "has no differential privacy"
    elif ledger is None or ledger.path is None:
        risks["no-ledger"] = "is charged to no ledger file, so every restart spends its epsilon again"
    if rules.scheme == "plain":
        risks["plain"] = "shows this client's updates to the coordinator"
    if not private and (rules.dropouts > 0 or rules.cohorts > 1):
        risks["exposure"] = "lets sums with and without this client be compared"
    if too_few:
        risks["no-colluders"] = "has colluders = 0, so it does not withstand a single curious peer"

    if refused := [word for word in risks if word not in allow]:
        advice = remedy.format(words=json.dumps([*allow, *refused]))
        if "no-ledger" in refused:
            advice += '; ledger=Ledger("ledger.sqlite", Policy(cap=8)) makes "no-ledger" needless'
        raise InputError(
            f"this run {', and '.join(risks[word] for word in refused)}: to accept that, {advice}"
        )
    if (budget := configuration.budget) is None:
        return WITHOUT_DP
    return budget.terms(configuration.training.rounds, configuration.calibration_share)


def _check_words(allow: Collection[str]) -> None:
    if isinstance(allow, str | bytes | dict) or not isinstance(allow, Collection):
        raise InputError(f'allow takes a list of words, such as ["no-dp"], not {allow!r}')
    for word in allow:
        if word not in get_args(Allowance):
            raise InputError(f"allow takes {', '.join(map(json.dumps, get_args(Allowance)))}, not {word!r}")
