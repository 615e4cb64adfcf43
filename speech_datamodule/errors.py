"""Errors about a user's data or settings. Each message names the place, the cause and the remedy."""


class DataError(Exception):
    """The base of every error about a user's data or settings."""


class SettingsError(DataError):
    """An option has a value that cannot be used."""


class ManifestError(DataError):
    """A manifest, or another file that describes a corpus, cannot be understood."""


class RowError(DataError):
    """One row's data cannot be used. This is the only kind of error that `on_error=skip` skips.

    Raise it in a task's `load`. The manifest and the row's id are added to the message.
    """


class LengthError(RowError):
    """A row is not as long as its manifest declares."""


class DeniedError(RowError):
    """The storage refuses access. Some servers say so of a file that does not exist."""


class CacheError(DataError):
    """The cache cannot be written."""


class CheckpointError(DataError):
    """A checkpoint does not fit this DataModule."""


class RanksDifferError(DataError):
    """The ranks of one job have different data or settings."""


class FixedSettingError(SettingsError, AttributeError):
    """A setting was assigned after its DataModule had been made."""


class UnknownArgumentError(SettingsError, TypeError):
    """A constructor was given an argument that it does not have."""


class WorkerError(DataError, RuntimeError):
    """A worker process died, or could not be started."""


class VersionError(DataError):
    """An installed library lacks something that we rely on."""
