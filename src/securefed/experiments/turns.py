"""Long calls that take turns when several threads make them."""

import threading
from collections.abc import Callable
from functools import wraps

_TURN = threading.RLock()


def one_at_a_time[**Arguments, Value](function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Let a call wait for any other that is marked in this way.

    pandas, SciPy and matplotlib swap the process's warning filters while they work, and two threads that do
    so at once leave the wrong ones behind. matplotlib's text layout and joblib's workers are shared too.
    """

    @wraps(function)
    def in_turn(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        with _TURN:
            return function(*arguments, **options)

    return in_turn
