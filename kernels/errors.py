"""The error that choosing a back end raises."""


class KernelsUnavailable(RuntimeError):
    """The back end that was asked for cannot run here. The message is a clause that says why."""
