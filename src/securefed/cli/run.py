"""`securefed run`."""

from typing import Any

import securefed
from securefed.cli.options import (
    DataOption,
    FederationArgument,
    NoEvidenceOption,
    OutOption,
    new_folder,
    run_options,
)
from securefed.cli.output import show_result


@run_options()
def run(
    federation: FederationArgument,
    data: DataOption = None,
    out: OutOption = None,
    no_evidence: NoEvidenceOption = False,
    **options: Any,
) -> None:
    """Train a federation with every party in this process, and write a report."""
    show_result(
        securefed.run(
            federation,
            data=data,
            out=out or new_folder(federation),
            progress=True,
            evidence=not no_evidence,
            **options,
        )
    )
