"""The executor: checks a plan's memory and files, then runs its windows on each device."""

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import compress

import torch

from ..devices import gpus, host
from ..errors import DeviceError
from ..plan.load_plan import LoadPlan, Window, plan_load
from ..plan.moves import Move
from ..plan.options import Options
from .cuda import GpuResources, staging_on_device
from .exchange import exchange
from .progress import metering
from .windows import Files, Finished, WindowRunner, prepare_files, warn_of_overflow

Results = Generator[Finished, None, None]


class Executor:
    """Runs plans, from any number of threads. Between them it holds no thread and no descriptor.

    It keeps what a GPU would make each run pay for again: the pinned ring, and the factors of
    moves that were given to `prepare`.
    """

    def __init__(self) -> None:
        self._resources = GpuResources()

    def __reduce__(self) -> tuple[type["Executor"], tuple[()]]:
        return Executor, ()

    def close(self) -> None:
        """Unpins the ring. Runs that are under way go on, and drop theirs as they end."""
        self._resources.close()

    def load(self, moves: Iterable[Move], options: Options) -> dict[str, torch.Tensor]:
        return collect(self.run(moves, options))

    def stream(
        self, moves: Iterable[Move], options: Options
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        return _one_by_one(self.run(moves, options, streaming=True))

    def run(self, moves: Iterable[Move], options: Options, streaming: bool = False) -> Results:
        """Checks the memory and the files now, and returns a generator that makes the moves.

        They come in order within each device.
        """
        if options.group is None:
            if isinstance(moves, list) and (launch := self._resources.replays.find(moves)):
                return _replay(moves, launch)
            return self._run(plan_load(moves, options, streaming))
        rows = list(moves)
        _check_memory(plan_load(rows, options.alone(), streaming))
        return exchange(rows, options, streaming, lambda plan: _one_by_one(self._run(plan)))

    def prepare(self, moves: list[Move], options: Options, keep: bool) -> None:
        """Compiles for moves between a GPU's own tensors. With `keep`, it uploads for them too."""
        plan, rehearsed = plan_load(moves, options), []
        for place, windows in plan.windows.items():
            runner = WindowRunner(plan, place, prepare_files(plan), self._resources, None)
            with _out_of_memory(place), closing(runner):
                rehearsed += runner.rehearse(windows, keep)
        if len(rehearsed) == 1 and rehearsed[0] is not None:
            self._resources.replays.keep(moves, rehearsed[0])

    def _run(self, plan: LoadPlan) -> Results:
        _check_memory(plan)
        return self._deliver(plan, prepare_files(plan))

    def _deliver(self, plan: LoadPlan, files: Files) -> Results:
        progress = plan.options.progress
        with metering(progress, plan.moves) if progress else nullcontext() as meter:
            for place, windows in plan.windows.items():
                runner = WindowRunner(plan, place, files, self._resources, meter)
                with _out_of_memory(place), closing(runner):
                    yield from runner.run(windows)


def _replay(moves: list[Move], launch: Callable[[torch.Tensor], None]) -> Results:
    place, views = moves[0].device, [move.into for move in moves if move.into is not None]
    with _out_of_memory(place), torch.cuda.device(place):
        launch(flags := torch.zeros(len(moves), dtype=torch.int32, device=place))
    torch.autograd.graph.increment_version(views)
    for move in compress(moves, flags.tolist()):  # which waits for the kernels
        warn_of_overflow(move)
    yield [move.name for move in moves], views


def _check_memory(plan: LoadPlan) -> None:
    for place, windows in plan.windows.items():
        sizes = _new_sizes(plan, windows)
        needed = sum(sizes)
        if plan.streaming or place.type not in ("cpu", "cuda"):
            needed = min(needed, max(sizes, default=0) + plan.options.staging_bytes)
        if place.type == "cuda":
            gpus.check_memory(place, needed + staging_on_device(plan, windows))
        else:
            host.check_memory(needed)


def _new_sizes(plan: LoadPlan, windows: list[Window]) -> list[int]:
    first, end = windows[0].moves.start, windows[-1].moves.stop
    sizes, views = plan.moves.sizes, plan.moves.views
    if not views and not plan.mapped:
        return sizes[first:end]
    return [sizes[n] for n in range(first, end) if n not in views and n not in plan.mapped]


@contextmanager
def _out_of_memory(place: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
        if place.type != "cuda":
            raise DeviceError(f"{place} ran out of memory in mid-load: {error}") from None
        raise gpus.out_of_memory(place, f"The load ran out of memory on {place}") from None


@contextmanager
def releasing(results: Results) -> Iterator[Iterator[Finished]]:
    """Stops the run on the way out. An error's traceback must not keep tensors alive."""
    try:
        with closing(results):
            yield results
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def collect(results: Results) -> dict[str, torch.Tensor]:
    loaded: dict[str, torch.Tensor] = {}
    try:
        with releasing(results):
            for names, tensors in results:
                loaded.update(zip(names, tensors, strict=True))
                tensors.clear()
    except BaseException:
        loaded.clear()
        raise
    return loaded


def _one_by_one(results: Results) -> Generator[tuple[str, torch.Tensor], None, None]:
    with releasing(results):
        for names, tensors in results:
            tensors.reverse()
            try:
                for name in names:
                    yield name, _for_current_stream(tensors.pop())
            finally:
                tensors.clear()


def _for_current_stream(tensor: torch.Tensor) -> torch.Tensor:
    # It was allocated ahead, and the consumer may have turned to another stream since.
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
