"""Signal handling: SIGINT and SIGTERM stop a server, and SIGHUP is ignored."""

import signal
import sys
import threading

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]

_RESEND_SECONDS = 0.25  # Long enough for the hook that sets the timer to have returned.


def ignore_hangups() -> None:
    """Ignore SIGHUP, which a closed terminal or a log rotation sends. Our children inherit this."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


class _Stop(SystemExit):
    """The exit that a stop signal raises on the main thread."""


def exit_on_stop_signals() -> None:
    """Make a stop signal unwind the stack and exit with 0, until the HTTP server takes over.

    Python drops an exception that is raised in a finalizer or a fork hook. A signal that lands in
    one is therefore sent again, a moment later.
    """
    report_unraisable = sys.unraisablehook

    def stop(*_: object) -> None:
        ignore_stop_signals()
        raise _Stop(0)

    def listen() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, stop)

    def resend_dropped_stop(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is not _Stop:
            report_unraisable(unraisable)
            return
        listen()
        to_this_thread = threading.get_ident(), signal.SIGTERM
        resend = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, to_this_thread)
        resend.daemon = True
        resend.start()

    sys.unraisablehook = resend_dropped_stop
    listen()


def ignore_stop_signals() -> None:
    """Ignore stop signals from now on, so that a second one cannot cut the cleaning up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
