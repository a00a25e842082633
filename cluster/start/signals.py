"""The signals that stop a server, and the one that does not."""

import signal
import sys

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]


def ignore_hangups() -> None:
    """Ignore SIGHUP, which a closed terminal or a log rotation sends. Our children inherit this."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def exit_on_stop_signals() -> None:
    """Make a stop signal unwind the stack and exit with 0, while there is nothing to drain yet."""

    def stop(*_: object) -> None:
        ignore_stop_signals()
        sys.exit(0)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)


def ignore_stop_signals() -> None:
    """Ignore stop signals from now on, so that a second one cannot cut the cleaning up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
