"""Paged prefill and split-KV decode. The host lists each program's work, so the grids never change.

Positions count from a request's first listed block. Scores are kept in base 2.
"""

import triton
import triton.language as tl

WORK_FIELDS = tl.constexpr(6)
# Finite, so that a row which has seen no key yet subtracts to 0 rather than NaN.
NO_SCORE = tl.constexpr(-1e38)


@triton.jit
def write_kernel(
    key: tl.tensor,
    value: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    slots: tl.tensor,
    key_stride: int,
    value_stride: int,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    target = tl.load(slots + token) * WIDTH + columns
    keys = tl.load(key + token * key_stride + columns, inside)
    values = tl.load(value + token * value_stride + columns, inside)
    tl.store(key_cache + target, keys, inside)
    tl.store(value_cache + target, values, inside)


@triton.jit
def _attend(
    state: tl.tuple,
    query: tl.tensor,
    caches: tl.tuple,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    scale: float,
    start: tl.tensor,
    stop: tl.tensor,
    bounds: "tl.tuple | None",
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold the keys from `start`, a multiple of KEYS, to `stop` into a running softmax.

    `bounds` holds the oldest key of any row, then each row's oldest and newest. None means that all rows see all keys.
    """
    total, maximum, weight = state
    key_cache, value_cache = caches
    dims = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        first = tl.multiple_of(first, KEYS)
        columns = first + tl.arange(0, KEYS)
        if BLOCK % KEYS == 0:
            slots = tl.load(blocks + first // BLOCK).to(tl.int64) * BLOCK + first % BLOCK + tl.arange(0, KEYS)
        else:
            slots = tl.load(blocks + columns // BLOCK, columns < stop, 0).to(tl.int64) * BLOCK + columns % BLOCK
        offsets = (slots[:, None] * KV_HEADS + kv_head) * SIZE + dims
        # What no row sees is not even loaded: a zero weight times NaN is still NaN.
        loaded = dims < SIZE
        if bounds is not None:
            loaded = loaded & ((columns >= bounds[0]) & (columns < stop))[:, None]
        keys = tl.load(key_cache + offsets, loaded, 0.0)
        scores = tl.dot(query, keys.T, input_precision="ieee")
        if bounds is not None:
            scores = tl.where((columns[None, :] >= bounds[1]) & (columns[None, :] <= bounds[2]), scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_maximum[:, None])
        decay = tl.exp2(maximum - new_maximum)
        weight = weight * decay + tl.sum(weights, 1)
        maximum = new_maximum
        values = tl.load(value_cache + offsets, loaded, 0.0)
        total = tl.dot(weights.to(query.dtype), values, total * decay[:, None], input_precision="ieee")
    return total, maximum, weight


@triton.jit
def _empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)


@triton.jit
def prefill_kernel(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    out: tl.tensor,
    work: tl.tensor,
    block_list: tl.tensor,
    query_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    item = work + tl.program_id(0) // KV_HEADS * WORK_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    length, first_token, first_row = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    context, stop, blocks = tl.load(item + 3), tl.load(item + 4), block_list + tl.load(item + 5)
    if length == 0:
        return
    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, WIDTH)[None, :]
    inside = (rows < length * GROUP)[:, None] & (dims < SIZE)
    tokens = (first_token + rows // GROUP).to(tl.int64)[:, None]
    within = (kv_head * GROUP + rows % GROUP)[:, None] * SIZE + dims
    queries = tl.load(query + tokens * query_stride + within, inside, 0.0)

    first_position = context + first_row // GROUP
    positions = tl.minimum(context + rows // GROUP, stop - 1)[:, None]
    caches = (key_cache, value_cache)
    state = _empty_state(ROWS, WIDTH)
    # Between `shared_start` and `shared_stop` every row sees every key, and no mask is needed.
    shared_start = 0
    bounds = (0, 0, positions)
    if WINDOW is not None:
        oldest = tl.maximum(first_position - WINDOW + 1, 0)
        shared_start = tl.cdiv(tl.maximum(stop - WINDOW, 0), KEYS) * KEYS
        bounds = (oldest, positions - WINDOW + 1, positions)
        edge = oldest // KEYS * KEYS, tl.minimum(shared_start, stop)
        state = _attend(state, queries, caches, blocks, kv_head, scale, *edge, bounds, KV_HEADS, SIZE, BLOCK, KEYS)
    shared_stop = tl.maximum(tl.minimum(first_position + 1, stop) // KEYS * KEYS, shared_start)
    state = _attend(
        state, queries, caches, blocks, kv_head, scale, shared_start, shared_stop, None,
        KV_HEADS, SIZE, BLOCK, KEYS,
    )  # fmt: skip
    total, _, weight = _attend(
        state, queries, caches, blocks, kv_head, scale, shared_stop, stop, bounds, KV_HEADS, SIZE, BLOCK, KEYS
    )
    attended = total * (1 / weight)[:, None]
    tl.store(out + tokens * (KV_HEADS * GROUP * SIZE) + within, attended, inside)


@triton.jit
def decode_kernel(
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    out: tl.tensor,
    piece_outputs: tl.tensor,
    piece_weights: tl.tensor,
    arrivals: tl.tensor,
    work: tl.tensor,
    block_list: tl.tensor,
    query_stride: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    item = work + tl.program_id(0) // KV_HEADS * WORK_FIELDS
    kv_head = tl.program_id(0) % KV_HEADS
    pieces, row, first_piece = tl.load(item), tl.load(item + 1).to(tl.int64), tl.load(item + 2)
    start, stop, blocks = tl.load(item + 3), tl.load(item + 4), block_list + tl.load(item + 5)
    if pieces == 0:
        return
    heads, dims = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inside = (heads < GROUP)[:, None] & (dims < SIZE)
    within = heads[:, None] * SIZE + dims
    queries = tl.load(query + row * query_stride + kv_head * GROUP * SIZE + within, inside, 0.0)
    total, maximum, weight = _attend(
        _empty_state(ROWS, WIDTH), queries, (key_cache, value_cache), blocks, kv_head, scale,
        start // KEYS * KEYS, stop, (start, start, stop - 1), KV_HEADS, SIZE, BLOCK, KEYS,
    )  # fmt: skip
    weight = tl.where(weight > 0, weight, 1.0)
    out += (row * KV_HEADS + kv_head) * GROUP * SIZE
    if pieces == 1:
        tl.store(out + within, total / weight[:, None], inside)
    else:
        tl.store(piece_outputs + tl.program_id(0) * GROUP * SIZE + within, total / weight[:, None], inside)
        tl.store(piece_weights + tl.program_id(0) * GROUP + heads, maximum + tl.log2(weight), heads < GROUP)
        # The last piece to arrive merges them all, which saves a launch. The barrier publishes every thread's stores.
        tl.debug_barrier()
        counter = arrivals + row * KV_HEADS + kv_head
        if tl.atomic_add(counter, 1, sem="acq_rel") == pieces - 1:
            tl.store(counter, 0)
            first = (first_piece * KV_HEADS + kv_head) * GROUP
            _merge(piece_outputs + first * SIZE, piece_weights + first, out, pieces, KV_HEADS, GROUP, SIZE, WIDTH)


@triton.jit
def _merge(
    outputs: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    pieces: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = triton.next_power_of_2(GROUP)
    AT_ONCE: tl.constexpr = triton.cdiv(8192, HEADS * WIDTH)
    heads, dims = tl.arange(0, HEADS), tl.arange(0, WIDTH)
    total, maximum, weight = _empty_state(HEADS, WIDTH)
    for first in tl.range(0, pieces, AT_ONCE, num_stages=1):
        some = first + tl.arange(0, AT_ONCE)[:, None]
        entries = some * KV_HEADS * GROUP + heads[None, :]
        present = (some < pieces) & (heads < GROUP)[None, :]
        # Other processors wrote these, so read past this one's L1.
        logs = tl.load(log_weights + entries, present, NO_SCORE, cache_modifier=".cg")
        inside = present[:, :, None] & (dims < SIZE)[None, None, :]
        parts = tl.load(outputs + entries[:, :, None] * SIZE + dims[None, None, :], inside, 0.0, cache_modifier=".cg")
        new_maximum = tl.maximum(maximum, tl.max(logs, 0))
        weights, decay = tl.exp2(logs - new_maximum[None, :]), tl.exp2(maximum - new_maximum)
        total = total * decay[:, None] + tl.sum(parts * weights[:, :, None], 0)
        weight = weight * decay + tl.sum(weights, 0)
        maximum = new_maximum
    written = (heads < GROUP)[:, None] & (dims < SIZE)[None, :]
    tl.store(out + heads[:, None] * SIZE + dims[None, :], total / weight[:, None], written)
