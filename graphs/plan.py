"""A plan: the list of buckets that get a graph."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from graphs.bucket import Bucket, Limits


class PlanError(ValueError):
    """A plan cannot serve the limits."""


@dataclass(frozen=True, init=False)
class Plan:
    buckets: tuple[Bucket, ...]

    def __init__(self, buckets: Iterable[Bucket]) -> None:
        object.__setattr__(self, "buckets", tuple(sorted(set(buckets))))

    def __len__(self) -> int:
        return len(self.buckets)

    @property
    def most_tokens(self) -> int:
        """In one pass."""
        return max(bucket.tokens for bucket in self.buckets)

    def check(self, limits: Limits) -> None:
        """Raise unless one token of one longest request fits in each phase. Cutting then covers any step."""
        blocks = limits.longest_request_blocks
        for bucket in self.buckets:
            if blocks and bucket.decode_rows and not bucket.decode_blocks:
                raise PlanError(
                    f"the bucket '{bucket}' has no decode_blocks, as if planned for other hardware or kernels; "
                    "plan again for these, or give it at least one block a row"
                )
        if sizes := self._lacking(limits):
            both_phases = any(b.prompt_tokens for b in self.buckets) and any(b.decode_rows for b in self.buckets)
            raise PlanError(
                f"the plan cannot serve a request of {limits.max_model_len} tokens; "
                f"add a bucket of at least {sizes}={blocks}{', or lower max_model_len' * both_phases}"
            )

    def is_closed(self, limits: Limits) -> bool:
        return not self._lacking(limits)

    def _lacking(self, limits: Limits) -> str | None:
        blocks = limits.longest_request_blocks
        if not any(b.prompt_tokens and b.context_blocks >= blocks for b in self.buckets):
            return "prompt_tokens=1, context_blocks"
        if not any(b.decode_rows and b.decode_blocks >= blocks for b in self.buckets):
            return "decode_rows=1, decode_blocks"
        return None

    def without_blocks(self) -> "Plan":
        """The plan for an attention whose shapes do not depend on block counts."""
        return Plan(replace(bucket, context_blocks=0, decode_blocks=0) for bucket in self.buckets)
