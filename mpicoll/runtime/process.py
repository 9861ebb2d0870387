"""What mpicoll does once for the whole process: the background thread, and every way to leave."""

import atexit
import math
import os
import sys
import threading
import time
import traceback
from functools import cache
from types import TracebackType
from typing import NoReturn

from mpi4py import MPI

from ..errors import Error, InvalidArgumentError
from ..transport.communicators import PROMISE
from ..transport.steps import LOCK, PULSE
from .census import WAITING
from .engine import ENGINES, Engine
from .hub import HUBS, progress, wrong_thread
from .trace import Trace

_SHORTEST_NAP, _LONGEST_NAP = 50e-6, 0.025
_OUTPUT_SECONDS = 0.3  # launchers drop output that is still on its way when a job aborts


class _Process:
    def __init__(self) -> None:
        self.pid, self.rank = os.getpid(), MPI.COMM_WORLD.rank
        self.trace = _open_trace(self.rank)
        self.aborts = False
        self._failing = False  # whether mpi4py will abort the job once Python has finished
        self._farewell = "has exited"
        self._courier: threading.Thread | None = None
        self._only_thread: int | None = None
        self._report = sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._leave)
        os.register_at_fork(
            before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=_disown_all
        )
        # MPI deletes the attributes of COMM_SELF first, when the host program finalizes it.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: self._leave()), True)
        self._watch_mpi4py_runner()

    def start_courier(self) -> None:
        wanted = os.environ.get("MPICOLL_PROGRESS_THREAD") != "0"
        with LOCK:
            if wanted and not self._courier and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
                self._courier = threading.Thread(target=self._serve, name="mpicoll", daemon=True)
                self._courier.start()
                PROMISE.threaded = True

    def check_thread(self) -> None:
        """Below MPI_THREAD_MULTIPLE one thread has all scopes, as a wait in one serves the rest."""
        level, me = MPI.Query_thread(), threading.get_ident()
        with LOCK:
            if level >= MPI.THREAD_SERIALIZED or MPI.Is_thread_main():
                self._only_thread = self._only_thread or me
            if level < MPI.THREAD_MULTIPLE and self._only_thread != me:
                raise wrong_thread("init")

    def _serve(self) -> None:
        """Answer peers and advance ops while the program is busy with other things."""
        nap = _LONGEST_NAP
        while True:
            time.sleep(nap)
            if not LOCK.acquire(blocking=False):
                nap = _LONGEST_NAP
                continue
            try:
                if not HUBS:
                    self._courier = None
                    return
                beats = PULSE.beats
                if not WAITING:
                    progress()
                    progress()  # MPI's first probe may only take in what the second then finds
                moved = not WAITING and PULSE.read() != beats
                nap = _SHORTEST_NAP if moved else min(nap * 1.25, _LONGEST_NAP)
                if self.trace:
                    self.trace.tick()
            finally:
                LOCK.release()

    def _leave(self) -> None:
        """Wait for the peers here, where they can still be answered, and not in MPI_Finalize."""
        if os.getpid() != self.pid:
            return
        try:
            for engine in ENGINES.copy():
                engine.close("the program is exiting, or MPI is finalized", self._farewell)
            for engine in ENGINES.copy():
                engine.linger(_OUTPUT_SECONDS if self._failing else math.inf)
        finally:
            with LOCK:
                HUBS.clear()
                ENGINES.clear()
                if self.trace:
                    self.trace.flush()

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, stack: TracebackType | None
    ) -> None:
        in_job = os.getpid() == self.pid and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1
        if not (self.aborts and in_job):
            self._farewell = f"has exited, on {error!r:.200}"
            self._report(kind, error, stack)
            return
        try:
            if self.trace:
                self.trace.mark("uncaught exception", error=repr(error))
            heading = f"mpicoll: uncaught exception on rank {self.rank}; ending the job\n"
            if self._report is sys.__excepthook__:
                # One write, so that several ranks' tracebacks do not interleave.
                sys.stderr.write(heading + "".join(traceback.format_exception(error)))
            else:
                sys.stderr.write(heading)
                self._report(kind, error, stack)
        finally:
            abort(130 if kind is KeyboardInterrupt else 1)

    def _watch_mpi4py_runner(self) -> None:
        """`python -m mpi4py` aborts only after exit handlers, so ours must not wait for peers."""
        runner = sys.modules.get("mpi4py.run")
        if runner is None:
            return
        set_status = runner.set_abort_status

        def noting(status: object) -> None:
            self._failing = bool(status.code if isinstance(status, SystemExit) else status)
            set_status(status)

        runner.set_abort_status = noting  # type: ignore[attr-defined]


def abort(status: int) -> NoReturn:
    """End the whole job, once what was printed has had time to arrive."""
    try:
        sys.stderr.flush()
        sys.stdout.flush()
        time.sleep(_OUTPUT_SECONDS)
    finally:
        MPI.COMM_WORLD.Abort(status)


def _open_trace(rank: int) -> Trace | None:
    path = os.environ.get("MPICOLL_TRACE")
    try:
        return Trace(path, rank) if path else None
    except OSError as error:
        raise InvalidArgumentError(f"init: MPICOLL_TRACE cannot be written: {error}") from error


def _disown_all() -> None:
    for engine in ENGINES:
        engine.disown()
    ENGINES.clear()
    HUBS.clear()
    LOCK.release()


_process = cache(_Process)


def prepare(abort_on_exception: bool) -> None:
    """Take on this process's exit, before anything else can go wrong."""
    if not MPI.Is_initialized() or MPI.Is_finalized():
        state = "finalized" if MPI.Is_finalized() else "not initialized; call MPI.Init_thread first"
        raise Error(f"init: MPI is {state}")
    process = _process()
    if process.pid != os.getpid():
        raise Error("init: this is a forked child process, and only its parent is part of the job")
    process.aborts |= bool(abort_on_exception)


def open_engine(comm: MPI.Intracomm, timeout: float, warn: float) -> Engine:
    _process().check_thread()
    engine = Engine(comm, timeout, warn)
    trace = _process().trace
    engine.hub.trace = trace and trace.for_scope(engine.hub.rank)
    _process().start_courier()
    return engine
