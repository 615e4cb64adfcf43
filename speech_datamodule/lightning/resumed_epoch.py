"""Sets where Lightning continues in the epoch that a checkpoint was saved in."""

import math
from collections.abc import Sequence, Sized

from speech_datamodule.lightning.internals import FitLoop, Next, Restart
from speech_datamodule.lightning.tracker import Tracker
from speech_datamodule.util.reporting import log


def align_resumed_epoch(loop: FitLoop, restart: Restart, trackers: Sequence[Tracker]) -> None:
    """Moves Lightning's position in the resumed epoch, so that the epoch ends when our batches do.

    The epoch keeps its whole length. Lightning reads that length once, and a shorter one would cut
    every later epoch short or skip its validation.
    """
    loop.forbid_saving_the_restored_step()
    if restart.next == Next.EPOCH_START:
        return
    cursors = [tracker.trainer_cursor for tracker in trackers]
    if restart.next == Next.EPOCH_END:
        loop.move_to_epoch_end(restart.steps if loop.length == math.inf else int(loop.length))
    elif reason := _reason_to_start_again(loop, trackers):
        trackers[0].run.allow_new_epoch(reason)
        for cursor in cursors:
            cursor.start_epoch()
        loop.move_to(steps=0, batches=0)
        return
    elif _sets_the_length(loop, trackers) and not cursors[0].steps_left:
        # The draws that are left are too few for these ranks, and open the next epoch.
        loop.move_to_epoch_end(int(loop.length))
        loop.step_epoch_schedulers()
    else:
        batches = cursors[0].offset
        if _sets_the_length(loop, trackers):
            batches = trackers[0].run.steps() - cursors[0].steps_left
            if (
                isinstance(loop.trainer.limit_train_batches, int)
                and loop.length < trackers[0].run.steps()
                and cursors[0].start.earlier is not None
            ):
                # An epoch that is limited to a number of steps keeps that number, whatever share of the data it now is.
                batches = max(cursors[0].offset, int(loop.length) - cursors[0].steps_left)
        batches = int(min(batches, loop.length - 1))
        keeps_its_steps = loop.step_takes_iterator and batches == cursors[0].offset
        loop.move_to(steps=restart.steps if keeps_its_steps else batches, batches=batches)
        for cursor in cursors:
            cursor.offset = batches
        for tracker, cursor in zip(trackers, cursors, strict=True):
            message = (
                f"Resuming epoch {cursor.position().epoch}, with {cursor.steps_left} batch(es) left for each rank."
            )
            tracker.pipeline.notices.tell(message, is_warning=False)


def _sets_the_length(loop: FitLoop, trackers: Sequence[Tracker]) -> bool:
    """Whether Lightning's epoch is one pass over one loader of ours."""
    return len(trackers) == 1 and loop.length == loop.limited(trackers[0].run.steps())


def _reason_to_start_again(loop: FitLoop, trackers: Sequence[Tracker]) -> str | None:
    """Returns why the rest of the saved epoch cannot be served, or None if it can."""
    for tracker in trackers:
        cursor = tracker.trainer_cursor
        if tracker.run.changes and not tracker.run.has_continued:
            return tracker.run.changes
        before = cursor.saved.get("world_size", cursor.world_size)
        ranks = f"the number of ranks was {before} and is {cursor.world_size}" * (before != cursor.world_size)
        change = tracker.run.changes or ranks
        if change and cursor.offset and loop.length < math.inf and not _sets_the_length(loop, trackers):
            return f"{change}, in the middle of an epoch whose length depends on several combined loaders"
        lengths = [len(loader) if isinstance(loader, Sized) else None for loader in loop.loaders]
        if (ahead := cursor.saved.get("fetched_ahead", 0)) > 1 + (
            None in lengths
        ) and tracker.run.steps() not in lengths:
            if None not in lengths:
                return "the training loader is wrapped in something that takes more than one batch for a step"
            # A wrapper that joins batches is ahead by at least one for each step. One that prefetches keeps its lead.
            if ahead >= cursor.offset:
                return (
                    f"the training loader's wrapper, which has no __len__, had taken {ahead} batches more than its "
                    f"{cursor.offset} step(s), so it may be joining batches and not prefetching them"
                )
            log.warning(
                "The training loader's wrapper had prefetched %d batches, which are served again. A wrapper must give "
                "one batch for each of ours.",
                ahead,
            )
    return None
