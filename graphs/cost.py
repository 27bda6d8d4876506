"""Modelled time of a pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphs.bucket import Bucket, Floats, Ints

Sizes = Ints | Floats | float


@dataclass(frozen=True)
class CostModel:
    """Seconds, from a bucket's sizes. Only the ratios matter to planning and covering.

    Matmuls follow a roofline with a round knee: the root of the squares of their reading and their computing.
    """

    per_pass: float  # launching
    per_token: float  # norms, activations and all else that no reading of weights hides
    per_pair: float  # one prompt token attending to one key
    per_block: float  # fetching one listed block
    block_size: int
    per_row: float = 0.0  # a decode row's recurrent state
    per_mix: float = 0.0  # what having both halves adds to a pass
    dense_read: float = 0.0
    dense_per_token: float = 0.0
    experts_read: float = 0.0  # all of the routed ones
    experts_per_token: float = 0.0
    experts_share: float = 1.0  # of those, the share that one token visits

    def seconds(self, prompt_tokens: Sizes, context_blocks: Sizes, decode_rows: Sizes, decode_blocks: Sizes) -> Any:
        tokens = prompt_tokens + decode_rows
        matmuls = (self.dense_read**2 + (tokens * self.dense_per_token) ** 2) ** 0.5
        if self.experts_read:
            visited = 1 - (1 - self.experts_share) ** tokens
            matmuls = matmuls + np.hypot(self.experts_read * visited, tokens * self.experts_per_token)
        halves = self._attention(prompt_tokens, context_blocks) + decode_blocks * self.per_block
        mixing = self.per_mix * (prompt_tokens * decode_rows > 0)
        return self.per_pass + tokens * self.per_token + matmuls + halves + decode_rows * self.per_row + mixing

    def bucket(self, bucket: Bucket) -> float:
        return float(
            self.seconds(bucket.prompt_tokens, bucket.context_blocks, bucket.decode_rows, bucket.decode_blocks)
        )

    def prompt(self, tokens: Ints | int, blocks: Ints | int) -> Floats | float:
        """What a prompt chunk adds to a large pass."""
        return tokens * self._per_token_at_best + self._attention(tokens, blocks)

    def decode(self, rows: Ints | int, blocks: Ints | int) -> Floats | float:
        """What decode rows add to a large pass."""
        return rows * (self._per_token_at_best + self.per_row) + blocks * self.per_block

    @property
    def _per_token_at_best(self) -> float:
        return self.per_token + self.dense_per_token + self.experts_per_token

    def _attention(self, tokens: Sizes, blocks: Sizes) -> Any:
        """Every packed token meets every listed block."""
        return tokens * self.per_pair * (blocks * self.block_size + tokens / 2) + blocks * self.per_block
