"""What every rank saw at an optimizer step: as batches, or as a page and a list of ids."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from speech_datamodule.config.options import PathLike, checked
from speech_datamodule.loader.replay import Replay, Seen
from speech_datamodule.state.checkpoint_files import read_plain, require_states, with_tied_remote
from speech_datamodule.storage.outputs import Kind, Output, require_replaceable, write_outputs
from speech_datamodule.tasks.audio.config import AudioConfig
from speech_datamodule.tasks.chat.config import ChatConfig
from speech_datamodule.tasks.chunks.config import ChunksConfig
from speech_datamodule.tasks.custom import TaskConfig
from speech_datamodule.tasks.speech_to_text.config import SpeechToTextConfig
from speech_datamodule.tasks.text.config import TextConfig
from speech_datamodule.tasks.text_to_speech.config import TextToSpeechConfig
from speech_datamodule.tools import page, previews
from speech_datamodule.tools.preparing import exclude_files
from speech_datamodule.util.errors import CheckpointError

# About 60 MB of page. Further rows show only their text.
_MOST_SECONDS_SHOWN = 1200
_PAGE = page.kind("replay", "Step ")
_CONFIGS = {
    cls.kind: cls
    for cls in (AudioConfig, ChatConfig, ChunksConfig, SpeechToTextConfig, TaskConfig, TextConfig, TextToSpeechConfig)
}
_IDS = Kind("a list of ids as replay wrote it", is_signed=True)


def replay(ckpt_path: PathLike, *, step: int, **overrides: Any) -> list[list[Any]]:
    """Rebuilds the batches that every rank trained on at one optimizer step.

    The settings come from the checkpoint. If the manifests of that step have changed since, it stops and says how.
    Editing the exclude file does no harm. Audio that was changed in place is not detected. See docs/long-runs.md.

    Args:
        ckpt_path: Any checkpoint that was saved after that step, whatever resumes and changes came between.
        step: The Trainer's `global_step` during those batches, which is the step that loggers show. The first is 0.
            docs/loops.md says how other loops count. Nothing is recorded with `overfit_batches`.
        overrides: Arguments of the DataModule. Give `root` if the corpus has moved, and give any component or task of
            your own again. `features_on_device` is not saved, so give that too for the device's own rounding.

    Returns:
        A list of batches for each rank. A rank has several under gradient accumulation.

    Example:
        for rank, batches in enumerate(replay("last.ckpt", step=2)):
            print(rank, [batch.ids for batch in batches])
    """
    seen = _seen_at(ckpt_path, step, overrides)
    ranks = range(1 + max(one.rank for one in seen))
    return [[one.pipeline.training_builder().finished(one.order) for one in seen if one.rank == rank] for rank in ranks]


def write_replay(ckpt_path: PathLike, step: int, given: Mapping[str, Any], output: Path) -> str:
    """Writes the page, and the ids beside it. Returns what to tell the user."""
    require_replaceable(output, _PAGE)
    seen = _seen_at(ckpt_path, step, given)
    ids = [name for one in seen for name in _lines_for(one)]
    listed = output.with_name(f"{output.stem}.ids.txt")
    lines = "".join(f"{name}\n" for name in dict.fromkeys(ids)).encode()
    require_replaceable(listed, _IDS, [file for one in seen for file in exclude_files(one.pipeline)], lines)
    document = page.document(f"Step {step}", list(_sections(seen)))
    write_outputs(Output(output, _PAGE, document.encode()), Output(listed, _IDS, lines))
    ranks = len({one.rank for one in seen})
    return (
        f"Step {step} took {len(ids)} rows, in {len(seen)} batch(es) on {ranks} rank(s). Wrote {output} and {listed}."
    )


def _lines_for(seen: Seen) -> list[str]:
    corpus = seen.pipeline.reader.training_corpus()
    if seen.pipeline.is_speech:
        return seen.pipeline.speech.left_out.lines_for(corpus, seen.order.rows)
    return corpus.texts("id", seen.order.rows)


def _seen_at(ckpt_path: PathLike, step: int, given: Mapping[str, Any]) -> list[Seen]:
    step, replays = checked("step", step, int), []
    given = with_tied_remote(ckpt_path, given)
    states = require_states(read_plain(ckpt_path, given.get("remote")), ckpt_path)
    # A checkpoint that is saved after a fit has the loader's copy of the state too.
    for state in (one for place, one in enumerate(states) if one not in states[:place]):
        replays.append(Replay(_CONFIGS[state["kind"]], state, given))
    if seen := [one for found in replays for one in found.seen_at(step)]:
        return seen
    if not (steps := replays[0].recorded_steps()):
        raise CheckpointError(
            f"{ckpt_path} has no record of steps. It was saved before the first, or with overfit_batches, or its run "
            "began under a release that kept none. Use data.batch_at to build a batch from its epoch and index."
        )
    raise CheckpointError(
        f"{ckpt_path} has no record of step {step}. Its steps are from {steps[0]} to {steps[-1]}. Give a checkpoint "
        "that was saved after that step, and in a part of the run that used this data."
    )


def _sections(seen: list[Seen]) -> Iterator[page.Html]:
    seconds_left = float(_MOST_SECONDS_SHOWN)
    for place, (rank, order, pipeline) in enumerate(seen):
        corpus, rows = pipeline.reader.training_corpus(), []
        lengths = pipeline.first_split().seconds[order.rows].tolist() if pipeline.is_speech else [0.0] * len(order.rows)
        for index, (row, seconds) in enumerate(zip(order.rows.tolist(), lengths, strict=True)):
            seconds_left -= min(seconds, previews.MOST_SECONDS_PLAYED)
            cells: list[object] = [corpus.value("id", row), "", "(left out for size)", previews.text_of(pipeline, row)]
            if seconds_left >= 0:
                cells = previews.first_row(pipeline, order.part(index, index + 1))
            rows.append([*cells, corpus.tables[corpus.locate(row)[0]].name, f"{seconds:.2f}" if seconds else ""])
        batch = sum(one.rank == rank for one in seen[:place])
        title = f"Rank {rank}, batch {batch} of the step, in epoch {order.epoch}"
        yield page.section(title, page.table([*previews.HEADER, "source", "seconds"], rows))
