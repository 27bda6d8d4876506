"""Modelled time of a pass."""

from dataclasses import dataclass

from graphs.bucket import Bucket, Floats, Ints


@dataclass(frozen=True)
class CostModel:
    """Seconds, linear in a bucket's sizes. Only the ratios matter to planning and covering."""

    per_pass: float  # reading the weights, and launching
    per_token: float  # the matmuls of one row
    per_pair: float  # one prompt token attending to one key
    per_block: float  # fetching one listed block
    block_size: int

    def prompt(self, tokens: Ints | int, blocks: Ints | int) -> Floats | float:
        """What a prompt half adds to a pass. Every packed token meets every listed block."""
        keys = blocks * self.block_size + tokens / 2
        return tokens * (self.per_token + self.per_pair * keys) + blocks * self.per_block

    def decode(self, rows: Ints | int, blocks: Ints | int) -> Floats | float:
        """What a decode half adds to a pass."""
        return rows * self.per_token + blocks * self.per_block

    def bucket(self, bucket: Bucket) -> float:
        prompt = self.prompt(bucket.prompt_tokens, bucket.context_blocks)
        return float(self.per_pass + prompt + self.decode(bucket.decode_rows, bucket.decode_blocks))
