"""The errors that a user's input can cause. Anything else that is raised is a bug or a fault."""

from opgraph.redaction import without_secrets


class Error(Exception):
    """Bad input. The message names the cause and the way out, and shows no URI's credentials."""

    exit_status = 2

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(x) if isinstance(x, str) else x for x in args))


class ModelError(Error):
    """A model cannot be read, or its graph is not valid."""


class InputError(Error):
    """Sample data or sizes do not fit the model."""


class ShapeError(InputError):
    """An input has another shape than the graph takes."""


class OptionError(Error):
    """An option has a value that cannot be used."""


class StrategyError(Error):
    """A strategy is not valid for its operator."""


class RunError(Error):
    """A run folder cannot be used as asked."""


class RunFault(RunError):
    """The place where a run is kept failed during the search."""

    exit_status = 1


class ClusterError(Error):
    """A cluster cannot be reached, or cannot hold the devices."""


class ClusterFault(ClusterError):
    """Ray failed through no fault of the input: it did not start, or it lost its nodes."""

    exit_status = 1


class DivergedError(Error):
    """The loss stopped being finite during training."""


class OutOfTimeError(Error):
    """The timeout ran out before there was a run to return."""

    exit_status = 1
