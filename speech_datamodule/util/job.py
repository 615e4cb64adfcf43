"""The processes that run one command together. A job of one process needs no process group.

Every rank must make the same calls in the same order, and none while it holds a cache lock: another rank may be
waiting for that lock.
"""

import contextlib
import itertools
import os
import socket
import struct
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from speech_datamodule.util.errors import CacheError, DataError, WorkerError
from speech_datamodule.util.parallel import allowed_cores, cpu_quota, usable_cores
from speech_datamodule.util.reporting import log

# Each result is preceded by the piece's number, the result's size and its checksum.
_HEAD = struct.Struct("<QQI")

Value = TypeVar("Value")
# Takes the numbers of some pieces, and yields their results in order. It may work ahead.
Work = Callable[[range], Generator[bytes, None, None]]

_USUAL_PIECES, _MOST_ROWS_PER_PIECE = 1024, 4096


class Receipts:
    """A receipt is one piece's saved result. The file's name must identify everything that the results depend on.

    A kill can cut the last receipt short, and two runs can write to one file. Either way, reading stops at the first
    receipt that is incomplete or out of order, so work may be repeated but no result is wrong.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def recover(self) -> int:
        """Drops the receipts that cannot be used, and returns the number of finished pieces."""
        count = size = 0
        for result in self.results():
            count, size = count + 1, size + _HEAD.size + len(result)
        with self._explained(), contextlib.suppress(FileNotFoundError):
            os.truncate(self.path, size)
        return count

    def results(self) -> Iterator[bytes]:
        with self._explained(), contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from _whole_results(file)

    def add(self, number: int, result: bytes) -> None:
        with self._explained():
            # The folder may have been deleted since the last piece.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                file.write(_HEAD.pack(number, len(result), zlib.crc32(result)) + result)

    def remove(self) -> None:
        with self._explained():
            self.path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheError(f"Cannot write {self.path}: {error}. Check the folder and its free space.") from error


def _whole_results(file: BinaryIO) -> Iterator[bytes]:
    expected, file_size = 0, os.fstat(file.fileno()).st_size
    while len(head := file.read(_HEAD.size)) == _HEAD.size:
        number, size, crc = _HEAD.unpack(head)
        # Zeros, which a crashed machine can leave, would look like an empty result.
        if number != expected or not 0 < size <= file_size or zlib.crc32(result := file.read(size)) != crc:
            return
        yield result
        expected += 1


def rows_per_piece(rows: int, multiple: int) -> int:
    """A piece is small enough that a kill loses little, and large enough that ranks seldom wait for each other.

    Its size does not depend on the number of ranks.
    """
    return max(min(rows // _USUAL_PIECES, _MOST_ROWS_PER_PIECE) // multiple, 1) * multiple


class Job:
    """With more than one rank, it talks through the default process group."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        # The last error that all ranks raised together.
        self.shared_error: DataError | None = None
        self._is_broken = False

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value. If a rank has failed in `together` instead, its error is raised."""
        return self._meet(value, None)

    def wait(self) -> None:
        self.gather(None)

    def broadcast(self, value: Value, source: int = 0) -> Value:
        if self.size == 1:
            return value
        # Ranks can only learn of an error in a gather.
        self.wait()
        box = [value if self.rank == source else None]
        with self._connected() as distributed:
            distributed.broadcast_object_list(box, source)
        return box[0]  # type: ignore[return-value]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave the block at once. If any raises a DataError in it, they all do."""
        try:
            yield
        except DataError as error:
            if self.size == 1 or self._is_broken or error is self.shared_error:
                raise
            self._meet(None, error)
        else:
            self.wait()

    def spread(self, count: int, work: Work, receipts: Receipts | None = None) -> Iterator[bytes]:
        """Deals `count` pieces to the ranks in turn, and gives every rank all their results, in order.

        Only one result for each rank is held at a time. A piece's DataError is raised everywhere in that piece's
        place. Any rank may have `receipts`. Finished pieces are read from the rank that has the most, and
        every rank's receipts get the pieces that they lack.
        """
        held = self.gather(own := receipts.recover() if receipts else 0)
        if 0 < (done := max(held)) < count:
            log.info("Continuing an earlier run, which finished %d of %d pieces.", done, count)
        source = held.index(done)
        earlier = self._replayed(done, source, receipts if self.rank == source else None)
        with contextlib.closing(self._in_rounds(range(done, count), work)) as rest:
            for number, result in enumerate(itertools.chain(earlier, rest)):
                if receipts and number >= own:
                    receipts.add(number, result)
                yield result

    def firsts_in(self, folder: Path) -> list[int]:
        """On different machines, one path may be different folders. Returns one rank for each, starting with 0."""
        if self.size == 1:
            return [0]
        # Only one rank can make a folder, even on a network file system, where a listing may be out of date.
        mark = folder / f".job-{self.broadcast(uuid.uuid4().hex)}"
        if is_first := self.rank == 0:
            _claim(mark)
        try:
            self.wait()
            is_first = is_first or _claim(mark)
            return [rank for rank, has_claimed in enumerate(self.gather(is_first)) if has_claimed]
        finally:
            if is_first:
                with contextlib.suppress(OSError):
                    mark.rmdir()

    def cores(self) -> int:
        """Returns this rank's share of the cores. srun may give each rank its own, or let all ranks use them all."""
        if self.size == 1:
            return usable_cores()
        own = allowed_cores()
        host = socket.gethostname()
        of_ranks = [cores for name, cores in self.gather((host, own)) if name == host]
        users = Counter(itertools.chain(*of_ranks))
        # A quota is for all of the machine's ranks together.
        busy_share = min(cpu_quota() / len(users), 1)
        return max(int(busy_share * sum(1 / users[core] for core in own) + 1e-6), 1)

    def _replayed(self, count: int, source: int, receipts: Receipts | None) -> Iterator[bytes]:
        results = receipts.results() if receipts else iter(())
        for _ in range(count):
            result = next(results, b"")
            if receipts and not result:
                raise CacheError(f"Another run changed {receipts.path} while it was being read. Run this again.")
            yield self.broadcast(result, source)

    def _in_rounds(self, numbers: range, work: Work) -> Generator[bytes, None, None]:
        with contextlib.closing(work(numbers[self.rank :: self.size])) as results:
            for _ in numbers[:: self.size]:
                own: bytes | DataError | None
                try:
                    own = next(results, None)
                except DataError as error:
                    own = error
                for result in self.gather(own):
                    if isinstance(result, DataError):
                        self.shared_error = result
                        raise result
                    if result is not None:
                        yield result

    def _meet(self, value: Value, error: DataError | None) -> list[Value]:
        """A rank that has failed makes the same call as one that has not, so it finds the others wherever they are."""
        if self.size == 1:
            return [value]
        answers: list[Any] = [None] * self.size
        with self._connected() as distributed:
            distributed.all_gather_object(answers, (value, error))
        for rank, (_, failure) in enumerate(answers):
            if failure is not None:
                self.shared_error = type(failure)(f"On rank {rank}: {failure}") if rank else failure
                raise self.shared_error
        return [answer for answer, _ in answers]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[Any]:
        # Imported here, so that a command's --help does not wait for torch.
        import torch.distributed

        try:
            yield torch.distributed
        except RuntimeError as error:
            self._is_broken = True
            raise WorkerError(
                f"Rank {self.rank} stops, because another process of the job did. Run the command again to continue "
                f"from here. The cause: {str(error).splitlines()[0]}"
            ) from error


def _claim(mark: Path) -> bool:
    """Returns whether this rank was first. If the folder cannot be written, a later write reports that."""
    try:
        mark.mkdir(parents=True)
    except FileExistsError:
        return False
    except OSError:
        pass
    return True
