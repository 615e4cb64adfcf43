"""The files of a run that a tool could take for its own earlier output."""

from pathlib import Path

from speech_datamodule.engine.engine import Engine


def exclude_files(engine: Engine) -> list[Path]:
    if engine.run.filter.exclude is None:
        return []
    return [engine.reader.paths.local(str(engine.run.filter.exclude))]
