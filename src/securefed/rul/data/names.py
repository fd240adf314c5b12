"""When two spellings are one name, and in what order names come."""

import re
import unicodedata

LABEL = "rul"
_LIKE_A_LABEL = re.compile(
    r"\b(rulp?|ttf|life ?span|^life ?time$"
    r"|(remaining|residual|consumed|used|total) ?(useful ?)?(life|cycles)"
    r"|(life|cycles) ?(remaining|left|consumed|used|fraction|percent(age)?|pct)"
    r"|(time|cycles|hours|days) ?(to|until) ?fail(ure)?)\b"
)
# No value tells a list of failures from one of repairs, so a name or an option must.
_SIDE_NAMES = {
    "failures": r"fail|breakdown",
    "repairs": r"maint|repair|replace|service|overhaul",
    "events": r"error|event|alarm",
    "attributes": r"attribute|machines|assets|units|equipment|metadata",
}


def key(name: str) -> str:
    """A column's name without its letter case, and with spaces and underscores as one."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def label_key(label: str) -> str:
    """A cell's text without its letter case or a full stop, and with 1, 1.0 and 1,00 as one."""
    label = " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".")
    if re.fullmatch(r"-?\d+[.,]\d+", label):
        label = label.replace(",", ".").rstrip("0").rstrip(".")
    return "0" if label == "-0" else label


def value_key(label: str) -> str:
    """The `label_key` of a mark or a category, in which a whole number may also have an exponent."""
    if re.fullmatch(r"\d(\.0*)?e[-+]?0+", label := label_key(label)):
        return label[0]
    return label


def natural(name: str) -> list[str]:
    """A sort key that puts 2 before 10."""
    return [*(part.zfill(20) if part.isdigit() else part for part in re.findall(r"\d+|\D+", key(name))), name]


def names_a_label(name: str) -> bool:
    """Whether a column's `name` says that it holds the remaining life, or something that gives it away."""
    return bool(_LIKE_A_LABEL.search(key(name)))


def side_named(name: str) -> str | None:
    """The side table that a file's or a sheet's `name` speaks of, if any."""
    return next((side for side, words in _SIDE_NAMES.items() if re.search(words, name, re.IGNORECASE)), None)
