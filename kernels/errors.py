"""Why a back end cannot be had."""


class KernelsUnavailable(RuntimeError):
    pass
