from gaudi_double import recipes
from gaudi_double.refusal import typed
from gaudi_double.settings import is_lazy


@typed
def mark_step(device_str: str = "", sync: bool = False) -> None:
    """Ends a recipe. It is no barrier, so transfers stay in flight."""
    if is_lazy():
        recipes.flush()
