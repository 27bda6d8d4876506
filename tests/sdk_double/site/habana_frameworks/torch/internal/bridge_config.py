from collections.abc import Iterator
from contextlib import contextmanager

from gaudi_double import recipes
from gaudi_double.dry_run import DryRun
from gaudi_double.refusal import require


@contextmanager
def env_setting(var: str, val: object) -> Iterator[None]:
    """As in the SDK, the flag stays set if the body raises."""
    require(var not in ("PT_HPU_LAZY_MODE", "PT_HPU_ENABLE_LAZY_COLLECTIVES"), 3, f"{var} changed after import")
    require(var == "PT_COMPILE_ONLY_MODE", 1, f"the setting {var} is not modelled")
    dry_run = DryRun("compile-only") if val else None
    yield
    if dry_run:
        recipes.flush()
        dry_run.end()
