"""The two ways in which securefed fails. Each message is one line that names the cause."""


class SecureFedError(Exception):
    """Base of every error that securefed raises on purpose."""


class InputError(SecureFedError, ValueError):
    """An option, plan or data file cannot be used. The command exits with 2."""


class RunError(SecureFedError):
    """A run that had started cannot go on. The command exits with 1."""


def cause_of(error: BaseException) -> str:
    """An exception from a user's code, in one line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}"
