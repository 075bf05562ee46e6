"""These are the errors of synchronised batch norm."""


class BatchNormError(RuntimeError):
    """The layers cannot be synchronised as they are used."""


class PeerFailedError(BatchNormError):
    """Another rank gave up this pass. Its error is the one to show, and the group can be used again."""
