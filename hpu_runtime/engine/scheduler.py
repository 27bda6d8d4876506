"""Continuous batching: first come, first served, with chunked prefill, prefix caching and preemption."""

import hashlib
from array import array
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from graphs import Limits
from hpu_runtime.core.sampling_params import SamplingParams
from hpu_runtime.core.step import NewBlocks, NewRequest, Step
from hpu_runtime.engine.block_pool import BlockPool


@dataclass(eq=False, slots=True)
class Request:
    token_ids: list[int]  # the prompt, then the output so far
    prompt_length: int
    max_length: int
    params: SamplingParams
    in_flight: int = 0  # tokens that have been scheduled for sampling and have not come back
    cached_tokens: int | None = None  # the prefix hit when it first ran
    row: int = 0  # 0 while it holds none
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    published: int = 0


class Scheduler:
    """At most one step may be in flight when the next is scheduled. Every cache group gets the same block ids."""

    def __init__(self, limits: Limits, num_blocks: int, groups: Collection[str], prefix_caching: bool) -> None:
        self._limits = limits
        self._groups = groups
        self._prefix_caching = prefix_caching
        self.pool = BlockPool(num_blocks)
        self.preempted = 0  # in the latest step
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}  # by row, oldest first
        self._free_rows = list(range(limits.max_num_seqs, 0, -1))
        self._freed_rows: list[int] = []
        self._new_blocks: list[tuple[int, int, int]] = []

    @property
    def has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def finish(self, request: Request) -> None:
        if request.row:
            self._release(request)
        elif len(request.token_ids) + request.in_flight < request.max_length:
            self._waiting.remove(request)  # it was preempted while its last token was in flight

    def schedule(self) -> tuple[Step, dict[int, Request]]:
        """The next step, and the request in each of its rows."""
        entries: list[tuple[int, int, int]] = []
        budget, self.preempted = self._limits.max_num_batched_tokens, 0
        # These only wait for their last token, so their rows and blocks can serve others already.
        for request in [r for r in self._running.values() if len(r.token_ids) + r.in_flight >= r.max_length]:
            self._release(request)
        for request in list(self._running.values()):
            if budget and request.row:
                budget -= self._advance(request, budget, entries)
        added = []
        while self._waiting and budget and not self.preempted and self._admit(self._waiting[0]):
            request = self._waiting.popleft()
            added.append(NewRequest(request.row, np.array(request.token_ids), request.prompt_length, request.params))
            budget -= self._advance(request, budget, entries)
        new_blocks = (
            dict.fromkeys(self._groups, NewBlocks(*zip(*self._new_blocks, strict=True))) if self._new_blocks else {}
        )
        rows, starts, counts = np.array(entries, np.int64).reshape(-1, 3).T
        step = Step(rows, starts, counts, self._freed_rows, added, new_blocks)
        self._freed_rows, self._new_blocks = [], []
        return step, dict(self._running)

    def _advance(self, request: Request, budget: int, entries: list[tuple[int, int, int]]) -> int:
        """Schedule the request's next tokens, preempting the newest requests for room. Returns how many."""
        length = len(request.token_ids) + request.in_flight
        count = min(length - request.computed, budget)
        while len(request.blocks) * self._limits.block_size < request.computed + count:
            if self.pool.free:
                self._append_block(request, self.pool.allocate())
                continue
            newest = next(reversed(self._running.values()))
            self._release(newest)
            self._waiting.appendleft(newest)
            self.preempted += 1
            if newest is request:
                return 0
        entries.append((request.row, request.computed, count))
        request.computed += count
        request.in_flight += request.computed == length
        self._publish(request)
        return count

    def _admit(self, request: Request) -> bool:
        """Give the request a row and its cached prefix, if all of its tokens fit: half a prompt would only thrash."""
        if not self._free_rows:
            return False
        hits = self._cached_prefix(request)
        blocks = -(-len(request.token_ids) // self._limits.block_size)
        if blocks - sum(map(self.pool.is_held, hits)) > self.pool.free:
            return False
        request.row = self._free_rows.pop()
        self._running[request.row] = request
        for block in hits:
            self.pool.hold(block)
            self._append_block(request, block)
        request.published = len(hits)
        request.computed = len(hits) * self._limits.block_size
        if request.cached_tokens is None:
            request.cached_tokens = request.computed
        return True

    def _cached_prefix(self, request: Request) -> list[int]:
        hits: list[int] = []
        scores_prompt = request.params.prompt_logprobs is not None and len(request.token_ids) == request.prompt_length
        if self._prefix_caching and not scores_prompt:
            # The last token is always computed, as its hidden state is needed.
            for index in range((len(request.token_ids) - 1) // self._limits.block_size):
                block = self.pool.find(self._block_key(request, index))
                if block is None:
                    break
                hits.append(block)
        return hits

    def _publish(self, request: Request) -> None:
        """Offer the blocks that are full by the end of this step, even to requests later in the same step."""
        if self._prefix_caching:
            while request.published < min(request.computed, len(request.token_ids)) // self._limits.block_size:
                self.pool.publish(request.blocks[request.published], self._block_key(request, request.published))
                request.published += 1

    def _block_key(self, request: Request, index: int) -> bytes:
        keys, size = request.block_keys, self._limits.block_size
        if index == len(keys):
            tokens = array("i", request.token_ids[index * size : (index + 1) * size])
            keys.append(hashlib.sha256((keys[-1] if keys else b"") + tokens.tobytes()).digest())
        return keys[index]

    def _append_block(self, request: Request, block: int) -> None:
        self._new_blocks.append((request.row, len(request.blocks), block))
        request.blocks.append(block)

    def _release(self, request: Request) -> None:
        self._publish(request)
        # Last block first, so that a prefix outlives its continuations.
        self.pool.release(reversed(request.blocks))
        del self._running[request.row]
        self._free_rows.append(request.row)
        self._freed_rows.append(request.row)
        request.row, request.blocks = 0, []
