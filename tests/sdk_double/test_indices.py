"""Row 10, and the cache of row 15: eagerly, and again when a graph meets the values."""

import pytest
import torch
import torch.nn.functional as F

from tests.sdk_double.support import as_graph, compiled, hpu, ones
from tests.sdk_double.worker import BLOCK_SIZE, on_card, refused

INDEXED = {
    "index_select": lambda table, index: table.index_select(0, index),
    "index_copy_": lambda table, index: table.index_copy_(0, index, ones(1, 2)),
    "index_add_": lambda table, index: table.index_add_(0, index, ones(1, 2)),
    "gather": lambda table, index: table.gather(0, index[None]),
    "scatter": lambda table, index: table.scatter(0, index[None], 0.0),
    "scatter_reduce": lambda table, index: table.scatter_reduce(0, index[None], ones(1, 1), "amax"),
    "embedding": lambda table, index: F.embedding(index, table),
    "one_hot": lambda table, index: F.one_hot(index, len(table)),
    "getitem": lambda table, index: table[index],
    "setitem": lambda table, index: table.__setitem__(index, ones(1, 2)),
}


@pytest.mark.parametrize("op", INDEXED)
@on_card("compile")
def test_an_index_must_be_in_range(op):
    INDEXED[op](ones(4, 2), hpu([3]))
    for index in (-1, 4):
        with refused(10, f"index {index} is outside"):
            INDEXED[op](ones(4, 2), hpu([index]))


@pytest.mark.parametrize("op", ["index_copy_", "setitem", "scatter_"])
@on_card("compile")
def test_only_row_0_of_a_table_takes_duplicate_writes(op):
    write = {
        "index_copy_": lambda rows: ones(4, 2).index_copy_(0, rows, ones(3, 2)),
        "setitem": lambda rows: ones(4, 2).__setitem__(rows, ones(3, 2)),
        "scatter_": lambda rows: ones(4, 2).scatter_(0, rows[:, None].expand(3, 2), ones(3, 2)),
    }[op]
    write(hpu([0, 1, 0]))
    with refused(10, "written twice"):
        write(hpu([1, 0, 1]))


@on_card("compile", "lazy")
def test_a_graph_checks_each_write_to_a_cache():
    cache, slots, keys = ones(2 * BLOCK_SIZE, 1, 2), hpu([0, 0]), ones(2, 1, 2)
    launch = as_graph(lambda: cache.index_copy_(0, slots, keys))
    slots.fill_(BLOCK_SIZE - 1)
    launch()
    for slot, reason in [(BLOCK_SIZE, "written twice"), (-1, "outside")]:
        slots.fill_(slot)
        with refused(10, reason):
            launch()
    slots.zero_()
    keys.fill_(torch.inf)
    with refused(15, "not finite"):
        launch()


@on_card("compile")
def test_a_cache_must_start_finite():
    with refused(15, "not finite"):
        torch.empty(4, 1, 2, device="hpu").index_copy_(0, hpu([1]), ones(1, 1, 2))


@on_card("compile")
def test_a_cache_must_be_its_own_allocation():
    shared, slot, key = ones(2, 4, 1, 2), hpu([1]), ones(1, 1, 2)

    def write(cache):
        cache.index_copy_(0, slot, key)

    for attempt in (write, compiled(write)):
        with refused(10, "larger buffer"):
            attempt(shared[1])
    with refused(10, "larger buffer"):
        compiled(lambda: write(shared[1]))()
