"""The errors that users can cause. Each message names the cause and, where there is one, the next step."""


class JugglerError(Exception):
    """The base class. The command line prints its message without a traceback."""


class DefinitionError(JugglerError):
    """A definition is unreadable or invalid."""


class InvalidMessageError(JugglerError):
    """A search or an outcome cannot be decoded. The error never quotes the message's content."""


class ModelError(JugglerError):
    """A model is corrupt, has a newer format, or was trained for another definition."""


class TrainingError(JugglerError):
    """No model can be trained from this log for this policy."""


class InsufficientDataError(TrainingError):
    """The log has too few searches or outcomes to train on."""


class WriteError(JugglerError):
    """A file cannot be written. The message names its path."""
