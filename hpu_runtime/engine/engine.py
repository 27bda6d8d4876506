"""The loop that joins the scheduler and the runner."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from hpu_runtime.core.settings import Settings
from hpu_runtime.core.step import StepResult
from hpu_runtime.engine.completion import Completion
from hpu_runtime.engine.request import Request
from hpu_runtime.engine.scheduler import Scheduler
from hpu_runtime.engine.traffic_recorder import TrafficRecorder
from hpu_runtime.runner.memory import Capacity
from hpu_runtime.runner.runner import Runner


class Engine:
    def __init__(
        self, runner: Runner, capacity: Capacity, settings: Settings, recorder: TrafficRecorder | None = None
    ) -> None:
        self._recorder = recorder
        self.runner = runner
        self.capacity = capacity
        self._prefix_caching = settings.enable_prefix_caching
        ahead = settings.async_scheduling
        self._steps_ahead = int(runner.platform.traits.runs_ahead if ahead is None else ahead)
        self._scheduler = self._new_scheduler()
        self.lock = threading.RLock()
        self._unfinished_call: object | None = None
        self.generated_tokens = self.cached_tokens = self.prefix_hits = self.preemptions = self.first_tokens = 0
        self.seconds_to_first_tokens = self._call_began = 0.0

    def run(self, completions: Sequence[Completion]) -> Iterator[list[Completion]]:
        """Run them all. After each step, yields those that gained a token. A later call ends this one."""
        with self.lock:
            if self._unfinished_call is not None:
                # An error or Ctrl-C may have struck between publishing a block and writing it, so trust nothing.
                self._scheduler = self._new_scheduler()
                if self.runner.encoding:
                    self.runner.encoding.forget()
            call = self._unfinished_call = self._steps(completions)
        while True:
            with self.lock:
                if self._unfinished_call is not call:
                    raise RuntimeError("a later call ended this stream; an LLM runs one call at a time")
                advanced = next(call, None)
                if advanced is None:
                    self._unfinished_call = None
                    return
            yield advanced

    def _steps(self, completions: Sequence[Completion]) -> Iterator[list[Completion]]:
        self.runner.watch.reset()
        self._call_began = time.perf_counter()
        scheduler = self._scheduler
        by_request = {completion.request: completion for completion in completions}
        for request in by_request:
            scheduler.add(request)
        in_flight: deque[tuple[Callable[[], StepResult], dict[int, Request]]] = deque()
        while scheduler.has_work or in_flight:
            if scheduler.has_work:
                step, requests = scheduler.schedule()
                self.preemptions += scheduler.preempted
                in_flight.append((self.runner.execute(step), requests))
            # With a step still queued behind this one, the device never waits for the host.
            if len(in_flight) > self._steps_ahead or not scheduler.has_work:
                wait, requests = in_flight.popleft()
                yield self._deliver(wait(), {row: by_request[request] for row, request in requests.items()})

    def _deliver(self, result: StepResult, completions: Mapping[int, Completion]) -> list[Completion]:
        # A completion that stopped while this step was in flight ignores it.
        for scores in result.scores:
            for index, row in enumerate(scores.rows.tolist()):
                if not completions[row].output.finish_reason:
                    completions[row].add_scores(scores, index)
        advanced = []
        for row, token in zip(result.rows.tolist(), result.token_ids.tolist(), strict=True):
            completion = completions[row]
            if completion.output.finish_reason:
                continue
            completion.add_token(token)
            advanced.append(completion)
            if len(completion.output.token_ids) == 1:
                self.first_tokens += 1
                self.seconds_to_first_tokens += time.perf_counter() - self._call_began
                self.cached_tokens += completion.request.cached_tokens or 0
                self.prefix_hits += bool(completion.request.cached_tokens)
            if completion.output.finish_reason:
                self._finish(completion)
        self.generated_tokens += len(advanced)
        return advanced

    def _finish(self, completion: Completion) -> None:
        request = completion.request
        self._scheduler.finish(request)
        if self._recorder:
            arrival = time.time() - (time.perf_counter() - self._call_began)
            self._recorder.record(
                arrival, request.prompt_length, len(completion.output.token_ids), request.cached_tokens or 0
            )

    def _new_scheduler(self) -> Scheduler:
        blueprint = self.runner.blueprint
        # Where buckets count blocks too, the tokens alone do not say what fills one.
        buckets = blueprint.plan.buckets if blueprint.limits.block_span == 0 else ()
        return Scheduler(blueprint.layout, self.capacity.sizes, self._prefix_caching, buckets)
