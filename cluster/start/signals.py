"""The signals that stop a server, and the one that does not."""

import signal
import sys

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]


def ignore_hangups() -> None:
    """A closed terminal or a log rotation sends SIGHUP. Our children inherit that it is ignored."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def exit_on_stop_signals() -> None:
    """For the start, when there is nothing to drain yet: unwind, and exit with 0."""

    def stop(*_: object) -> None:
        ignore_stop_signals()
        sys.exit(0)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)


def ignore_stop_signals() -> None:
    """For the end, so that a second signal cannot cut the cleaning up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
