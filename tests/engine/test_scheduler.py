"""The scheduler against a model of the device, which checks every cache slot that a step would read."""

from collections import deque

import numpy as np
import pytest

from graphs import Limits
from hpu_runtime import SamplingParams
from hpu_runtime.engine.block_pool import BlockPool
from hpu_runtime.engine.scheduler import Request, Scheduler

STOP = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 23


class Device:
    """A slot holds the whole prefix that produced it."""

    def __init__(self, limits, num_blocks):
        self.limits, self.num_blocks = limits, num_blocks
        self.slots, self.tables, self.tokens = {}, {}, {}

    def run(self, step):
        size = self.limits.block_size
        assert step.counts.sum() <= self.limits.max_num_batched_tokens and (step.counts > 0).all()
        assert len(set(step.rows)) == len(step.rows) and all(0 < row <= self.limits.max_num_seqs for row in step.rows)
        for row in step.finished:
            del self.tokens[row]
        for request in step.added:
            assert request.row not in self.tokens
            self.tokens[request.row], self.tables[request.row] = request.token_ids.tolist(), {}
        for new in step.new_blocks.values():
            for row, index, block in zip(new.rows, new.indices, new.ids, strict=True):
                assert 0 < block <= self.num_blocks
                self.tables[row][index] = block
        sampled = {}
        for row, start, count in zip(step.rows, step.starts, step.counts, strict=True):
            tokens = self.tokens[row]
            for position in range(start + count):
                slot, prefix = (self.tables[row][position // size], position % size), tokens[: position + 1]
                assert len(prefix) == position + 1
                if position >= start:
                    self.slots[slot] = prefix
                assert self.slots[slot] == prefix
            if start + count == len(tokens):
                sampled[row] = next_token(tokens)
                tokens.append(sampled[row])
        return sampled


def simulate(seed):
    random = np.random.default_rng(seed)
    limits = Limits(40, int(random.integers(1, 7)), int(random.integers(1, 50)), int(random.integers(2, 9)))
    num_blocks = -(-40 // limits.block_size) + int(random.integers(0, 8))
    scheduler, device = (
        Scheduler(limits, num_blocks, ["group"], prefix_caching=seed % 4 > 0),
        Device(limits, num_blocks),
    )
    stems = random.integers(1, 23, (3, 30)).tolist()
    prompts = [stems[random.integers(3)][: random.integers(1, 30)] for _ in range(25)]
    requests = [Request(list(p), len(p), int(random.integers(len(p) + 1, 41)), SamplingParams()) for p in prompts]
    arriving, in_flight, done, preemptions = deque(requests), deque(), set(), 0
    for _ in range(10_000):
        while arriving and random.random() < 0.5:
            scheduler.add(arriving.popleft())
        step, running = scheduler.schedule()
        preemptions += scheduler.preempted
        in_flight.append({running[row]: token for row, token in device.run(step).items()})
        for request, token in in_flight.popleft().items() if len(in_flight) > seed % 2 else ():
            if request not in done:
                request.token_ids.append(token)
                request.in_flight -= 1
                if token == STOP or len(request.token_ids) == request.max_length:
                    done.add(request)
                    scheduler.finish(request)
        if len(done) == len(requests):
            break
    assert len(done) == len(requests) and not scheduler.has_work
    assert scheduler.pool.free == num_blocks
    for prompt, request in zip(prompts, requests, strict=True):
        expected = list(prompt)
        while len(expected) < request.max_length and expected[len(prompt) :][-1:] != [STOP]:
            expected.append(next_token(expected))
        assert request.token_ids == expected
    return preemptions, sum(request.cached_tokens for request in requests)


def test_random_traffic_reads_only_what_was_written_and_gives_everything_back():
    preemptions, hits = np.sum([simulate(seed) for seed in range(120)], axis=0)
    assert preemptions > 100 and hits > 1000


@pytest.mark.parametrize("size", [3, 10**9])
def test_empty_blocks_go_before_cached_ones_and_the_oldest_of_those_first(size):
    pool = BlockPool(size)
    old, new, plain = (pool.allocate() for _ in range(3))
    pool.publish(old, b"old")
    pool.publish(new, b"new")
    pool.release([old, new, plain])
    assert pool.allocate() == plain
    assert pool.allocate() == (old if size == 3 else 4)
    assert (pool.find(b"old"), pool.find(b"new")) == (None if size == 3 else old, new)
