"""The exceptions, split by who must act."""


class EgressError(Exception):
    """The base of every error that egressgate raises on purpose. Its text names the fix."""


class SetupError(EgressError):
    """The operator must fix a flag, a file or the machine."""
