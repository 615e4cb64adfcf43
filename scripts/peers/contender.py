"""A contender in a process of its own, which shares no allocator, threads or libraries with the others."""

import contextlib
import importlib
import multiprocessing
import os
import resource
import sys
import time
import traceback
import warnings

from timing import drain


class Contender:
    def __init__(self, name, loader, imports, core, checkout=None, environment=None):
        self.name = name
        self.cpu_seconds = 0.0
        self._connection, theirs = multiprocessing.Pipe()
        arguments = (theirs, loader, imports, core, checkout, environment or {})
        self._process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def why_missing(self):
        """Waits for the process to start. Returns the error of its imports, if any."""
        return self._receive()

    def prepare(self, work):
        """Runs one epoch, which warms it up, and returns what `check_epoch` does. None means that it cannot."""
        self._connection.send(work)
        return self._receive()

    def __call__(self):
        self._connection.send("run")
        self.cpu_seconds += self._receive()

    def _receive(self):
        answer = self._connection.recv()
        if isinstance(answer, Exception):
            raise SystemExit(f"{self.name} failed: {answer}")
        return answer

    def close(self):
        self._connection.close()
        self._process.join()


def serve(connection, loader, imports, core, checkout, environment):
    warnings.simplefilter("ignore")
    os.environ.update(environment)
    if checkout:
        sys.path.insert(0, str(checkout))
    try:
        for name in imports:
            importlib.import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        connection.send(str(error).splitlines()[0])
        return
    from peers import checks, loaders

    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    connection.send(None)
    epoch = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            work = connection.recv()
            try:
                if work == "run":
                    answer = timed(epoch)
                else:
                    epoch = getattr(loaders, loader)(work)
                    answer = epoch and checks.check_epoch(work, epoch())
            except Exception:
                answer = RuntimeError(traceback.format_exc())
            connection.send(answer)


def timed(epoch):
    start = cpu_seconds()
    drain(epoch())
    # A thread that works ahead is waited for, so each epoch pays for as much as it found done.
    while True:
        end = cpu_seconds()
        time.sleep(0.005)
        if cpu_seconds() - end < 0.0005:
            return end - start


def cpu_seconds():
    """Of every thread, and of the programs that this process ran."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime
