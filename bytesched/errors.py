"""The exceptions that bytesched raises, by whose fault they are."""


class ByteschedError(Exception):
    """Base of every error that bytesched raises on purpose."""


class UsageError(ByteschedError, ValueError):
    """The caller made a mistake: a bad setting, file or argument, or ranks that disagree."""


class LaunchError(ByteschedError, RuntimeError):
    """The process was started in a way that MPI cannot work with."""


class PeerError(ByteschedError, RuntimeError):
    """Another rank finished early, stalled or became unreachable."""
