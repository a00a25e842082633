"""Stop signals during a start, in a process that does nothing else."""

import subprocess
import sys

SIGNALLED_IN_A_FINALIZER = """
import signal, sys, time
from lorafleet.cluster.start.signals import exit_on_stop_signals

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

exit_on_stop_signals()
Finalized()
time.sleep(30)
sys.exit("The start went on.")
"""


def test_a_stop_signal_that_lands_in_a_finalizer_still_stops_the_start():
    command = [sys.executable, "-c", SIGNALLED_IN_A_FINALIZER]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
