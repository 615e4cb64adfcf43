"""Shares the work on a source's shards among the ranks of a job."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from speech_datamodule.formats.shards.store import Entry, Missing, is_only_listing
from speech_datamodule.util.cache import digest
from speech_datamodule.util.errors import DataError
from speech_datamodule.util.job import Job
from speech_datamodule.util.parallel import map_in_order
from speech_datamodule.util.reporting import progress

# A source needs indexes and then parts. Anything beyond that is left to each rank.
_MOST_STEPS = 4
# A larger entry, such as unpacked audio, is made again for each cache.
_MOST_BYTES_SENT = 1 << 24


def index_together(open_source: Callable[[], object], cache_folder: Path, job: Job) -> None:
    """Fills each rank's cache with what `open_source` needs of its shards. An error waits for the real call."""
    firsts = job.firsts_in(cache_folder)
    for _ in range(_MOST_STEPS):
        missing = _missing(open_source)
        # Ranks that lack the same entries work as a team, whether or not they share a cache.
        lists = job.gather(missing and (digest([entry.key for entry in missing.entries]), len(missing.entries)))
        if not any(lists):
            return
        team = [rank for rank, other in enumerate(lists) if other == lists[job.rank]]
        rounds = max(-(-one[1] // lists.count(one)) for one in set(lists) if one)
        if not _make(missing, team, rounds, job, sends=len(firsts) > 1, keeps=job.rank in firsts):
            return


def _missing(open_source: Callable[[], object]) -> Missing | None:
    token = is_only_listing.set(True)
    try:
        with contextlib.suppress(DataError):
            open_source()
    except Missing as missing:
        return missing
    finally:
        is_only_listing.reset(token)
    return None


def _make(missing: Missing | None, team: list[int], rounds: int, job: Job, *, sends: bool, keeps: bool) -> bool:
    """In each round, every rank hands in one entry. Returns False if any failed."""
    entries = missing.entries if missing else []
    own = _made(missing, entries[team.index(job.rank) :: len(team)], sends) if missing else iter(())
    with progress(None, missing.description if missing else "Waiting", total=len(entries)) as bar, job.together():
        for number, result in zip(range(rounds), itertools.chain(own, itertools.repeat([])), strict=False):
            results = job.gather(result)
            if None in results:
                return False
            for entry, rank in zip(entries[number * len(team) : (number + 1) * len(team)], team, strict=False):
                if missing and keeps and (contents := results[rank]):
                    missing.store.files(_received(entry, contents))
                bar.update()
    return True


def _made(missing: Missing, entries: list[Entry], sends: bool) -> Iterator[list[bytes] | None]:
    """Yields each entry's files if they are to be sent, and None if it cannot be made."""

    def make(entry: Entry) -> list[bytes] | None:
        try:
            paths = missing.store.files(entry)
            if sends and sum(path.stat().st_size for path in paths) <= _MOST_BYTES_SENT:
                return [path.read_bytes() for path in paths]
        except (DataError, FileNotFoundError):
            return None
        return []

    return map_in_order(make, entries, missing.threads)


def _received(entry: Entry, contents: list[bytes]) -> Entry:
    def write(stem: Path) -> None:
        for suffix, content in zip(entry.suffixes, contents, strict=True):
            stem.with_suffix(suffix).write_bytes(content)

    return entry._replace(write=write)
