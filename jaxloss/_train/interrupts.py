"""If Ctrl-C arrives while JAX hashes or compares cache keys, JAX raises another type of error."""

import contextlib
import re
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_CACHE_KEY_ERROR = re.compile("__eq__|equality|hash")


@contextlib.contextmanager
def restore_keyboard_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` instead of that error, which does not always name its cause."""
    previous_handler, was_interrupted = signal.getsignal(signal.SIGINT), False
    if not callable(previous_handler) or threading.current_thread() is not threading.main_thread():
        yield  # No KeyboardInterrupt can be raised here.
        return

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        previous_handler(signal_number, frame)

    try:
        signal.signal(signal.SIGINT, record_interrupt)
        yield
    except (TypeError, ValueError) as error:
        if was_interrupted and _CACHE_KEY_ERROR.search(str(error)):
            raise KeyboardInterrupt from None
        raise
    finally:
        if signal.getsignal(signal.SIGINT) is record_interrupt:
            signal.signal(signal.SIGINT, previous_handler)
