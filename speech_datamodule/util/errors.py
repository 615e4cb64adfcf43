"""Errors about a user's data or settings. Each message names the place, the cause and the remedy."""

from speech_datamodule.util.urls import safe_to_show


class DataError(Exception):
    """The base class of every error about your data or settings.

    The message says where the problem is, what caused it and how to fix it. Problems that do not stop a run are logged
    instead, to the logger `speech_datamodule`.

    Example:
        try:
            SpeechToTextDataModule(root="corpus", train="no_such_split").setup("fit")
        except DataError as error:
            print(error)
    """

    def __init__(self, *parts: object) -> None:
        super().__init__(*(safe_to_show(part) if isinstance(part, str) else part for part in parts))


class SettingsError(DataError):
    """An option has a value that cannot be used."""


class ManifestError(DataError):
    """A manifest, or another file that describes a corpus, cannot be understood."""


class RowError(DataError):
    """Says that one row's data cannot be used. This is the only kind of error that `on_error="skip"` skips.

    Raise it in your task's `load` to mark a row as bad, with the reason as its message. The manifest and the row's id
    are added to the message for you. It is a kind of `DataError`.

    Example:
        def load(self, row, draw):
            audio = row.audio()
            if not audio.any():
                raise RowError("its audio is silent.")
            return audio
    """


class LengthError(RowError):
    """A row is not as long as its manifest declares."""


class DeniedError(RowError):
    """The storage denies access. Some servers also answer this way for a file that does not exist."""


class ThrottledError(DataError):
    """A server has throttled requests for too long. That says nothing about a row, so it is never skipped."""


class ChangedError(DataError):
    """A file is not the one that this run planned with. Its rows are not bad, so they are never skipped."""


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
