"""The 32k requests that Gemma 3 12B's cache holds on an H100, beside the same model with full caches. Computed."""

import json
import tempfile
from pathlib import Path

from benchmarks.table import print_table
from hpu_runtime.planning import Deployment

GEMMA_12B = {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15_360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "sliding_window": 1024,
}
CONTEXT = 32_768


def requests(window_pattern: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(GEMMA_12B | {"sliding_window_pattern": window_pattern}))
        deployment = Deployment(folder, hardware="h100", max_model_len=CONTEXT)
    layout = deployment.layout
    pools = layout.sizes(deployment.num_blocks, 0)
    return min(size // (layout.paged[group].block_span or layout.one_request_blocks) for group, size in pools.items())


if __name__ == "__main__":
    print_table([{"with windows": requests(6), "with full caches": requests(1)}])
