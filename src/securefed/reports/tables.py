"""CSV that a spreadsheet opens as data."""

import pandas as pd

# Text that a spreadsheet would run as a formula. A plain negative number is not one.
FORMULA = r"^(?=[=+\-@\t\r])(?!-\d+(\.\d+)?\Z)"


def to_csv(table: pd.DataFrame) -> str:
    """`table` as CSV. A leading apostrophe keeps a name such as `=A1` text."""
    guarded = table.replace(FORMULA, "'", regex=True)
    return str(guarded.to_csv(index=False, lineterminator="\n"))
