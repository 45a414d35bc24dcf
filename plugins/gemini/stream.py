"""One optimizer step, a window at a time: while one is stepped, the next are fetched and the last is written back."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch

from booster.checkpoint_io.core.streams import Fence, Lane, select_used_device
from booster.checkpoint_io.core.torch_internals import local_tensor
from booster.checkpoint_io.storage.direct_io import align
from booster.checkpoint_io.storage.io_workers import Job, run_jobs
from booster.plugins.gemini.placement import Chunk
from booster.plugins.gemini.tiers import InMemory
from booster.plugins.sliced_step import Slice, Update, is_elementwise


class _Part(NamedTuple):
    parameter: torch.Tensor
    start: int
    stop: int


class _Window(NamedTuple):
    group: int
    parts: list[_Part]


class State(NamedTuple):
    """A parameter's optimizer state."""

    homes: dict[str, InMemory]
    """The memory of the element-wise state values."""
    others: dict[str, Any]


def _windows(chunks: Iterable[Chunk], elements: int) -> Iterator[_Window]:
    for group, parameters in chunks:
        parts = [_Part(p, 0, local_tensor(p).numel()) for p in parameters if p.grad is not None]
        if len(parts) == 1 and parts[0].stop > elements:
            (parameter, _, size), stride = parts[0], align(elements)
            yield from (_Window(group, [_Part(parameter, at, min(size, at + stride))]) for at in range(0, size, stride))
        elif parts:
            yield _Window(group, parts)


class _Stage:
    """Memory for one window's state at the place where it is stepped."""

    def __init__(self) -> None:
        self._memory: dict[torch.device, torch.Tensor] = {}
        self.written: Future[None] | None = None

    def carve(self, wishes: list[tuple[torch.device, torch.dtype, int]]) -> Iterator[torch.Tensor]:
        sizes = [align(count * dtype.itemsize) for _, dtype, count in wishes]
        for device in {device for device, _, _ in wishes}:
            if device not in self._memory or len(self._memory[device]) < sum(sizes):
                self._memory.pop(device, None)
                self._memory[device] = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        position = 0
        for (device, dtype, count), size in zip(wishes, sizes, strict=True):
            yield self._memory[device][position : position + size].view(dtype)[:count]
            position += size


class _Fetch(NamedTuple):
    window: _Window
    stage: _Stage
    states: list[dict[str, Any]]
    done: Future[None] | None


class Mover:
    """Copies windows in one direction, one after another. It serves all of an optimizer's steps."""

    def __init__(self, name: str, lane: Lane) -> None:
        self._thread, self._lane = ThreadPoolExecutor(1, name), lane
        self._latest: list[Future[None]] = []

    def start(self, jobs: list[Job], window: _Window) -> Future[None] | None:
        """The jobs follow the kernels that are queued by now, which may use the same memory, and no later ones."""
        if not jobs:
            return None
        fence = Fence((local_tensor(part.parameter) for part in window.parts), self._lane)
        self._latest = [self._thread.submit(_run, jobs, fence)]
        return self._latest[0]

    def drain(self) -> None:
        wait(self._latest)
        self._latest = []


def _run(jobs: list[Job], fence: Fence) -> None:
    select_used_device()
    run_jobs([jobs], fence, lambda: None)


class Stream:
    def __init__(
        self,
        before: Mapping[torch.Tensor, State],
        home_for: Callable[[torch.Tensor, str, torch.dtype], InMemory],
        update: Update,
        reader: Mover,
        writer: Mover,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._before, self._home_for, self._update = before, home_for, update
        self._after: dict[torch.Tensor, State] = {}

    def run(self, chunks: Iterable[Chunk], elements: int, prefetch: int) -> dict[torch.Tensor, State]:
        """Step the parameters that have a gradient, and return their new state."""
        stages = [_Stage() for _ in range(prefetch + 2)]
        fetches: deque[_Fetch] = deque()
        try:
            for number, window in enumerate(_windows(chunks, elements)):
                fetches.append(self._fetch(window, stages[number % len(stages)]))
                if len(fetches) > prefetch:
                    self._step(fetches.popleft())
            while fetches:
                self._step(fetches.popleft())
            for stage in stages:
                _wait(stage.written)
        finally:
            self._reader.drain()
            self._writer.drain()
        for state in self._after.values():
            for home in state.homes.values():
                home.rewritten()
        return self._after

    def _fetch(self, window: _Window, stage: _Stage) -> _Fetch:
        _wait(stage.written)
        states, absent, wishes = [], [], []
        for parameter, start, stop in window.parts:
            before, device = self._before[parameter], local_tensor(parameter).device
            state = copy.deepcopy(before.others)  # each part of a parameter starts from the same step count
            states.append(state)
            for key, home in before.homes.items():
                state[key] = home.in_place(start, stop, device)
                if state[key] is None:
                    absent.append((state, key, home, start))
                    wishes.append((device, home.view.dtype, stop - start))
        jobs: list[Job] = []
        for (state, key, home, start), room in zip(absent, stage.carve(wishes), strict=True):
            state[key] = room
            jobs += home.reads(start, room)
        return _Fetch(window, stage, states, self._reader.start(jobs, window))

    def _step(self, fetch: _Fetch) -> None:
        _wait(fetch.done)
        slices = [
            Slice(_flat(parameter)[start:stop], _flat(parameter.grad)[start:stop], state, parameter)
            for (parameter, start, stop), state in zip(fetch.window.parts, fetch.states, strict=True)
        ]
        self._update(fetch.window.group, slices)
        jobs: list[Job] = []
        for (parameter, start, stop), each in zip(fetch.window.parts, slices, strict=True):
            after = self._after[parameter] = State({}, {})
            for key, value in each.state.items():
                if not is_elementwise(key, value, each.values):
                    after.others[key] = value
                    continue
                home = after.homes[key] = self._home_for(parameter, key, value.dtype)
                own = home.in_place(start, stop, value.device)
                if own is None:
                    jobs += home.writes(start, value.detach().contiguous())
                elif own.data_ptr() != value.data_ptr():
                    own.copy_(value.detach())
        fetch.stage.written = self._writer.start(jobs, fetch.window)


def _flat(tensor: Any) -> torch.Tensor:
    return local_tensor(tensor).detach().reshape(-1)


def _wait(work: Future[None] | None) -> None:
    if work is not None:
        work.result()
