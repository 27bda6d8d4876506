"""What a layer keeps between passes. Layers with equal specs form a group and share its block table."""

from dataclasses import dataclass

# Padding is an ordinary request: it owns this block of every cache, and this row of every table.
SPARE = 0


@dataclass(frozen=True)
class AttentionSpec:
    """Paged keys and values, all of them or the last `window`."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    window: int | None = None

    def __str__(self) -> str:
        return f"{self.num_heads} and {self.num_kv_heads} heads of {self.head_dim}"

    @property
    def group(self) -> str:
        return f"attention.{self.num_heads}.{self.num_kv_heads}.{self.head_dim}.{self.window or 'full'}"

    @property
    def block_span(self) -> int | None:
        """The most blocks that one token's window touches."""
        return None if self.window is None else -(-(self.window - 1) // self.block_size) + 1
