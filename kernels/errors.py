"""The error that choosing a back end raises."""


class KernelsUnavailable(RuntimeError):
    """Raised when the requested back end cannot run here.

    The message gives the reason as a clause, which the caller can put in its own sentence.
    """
