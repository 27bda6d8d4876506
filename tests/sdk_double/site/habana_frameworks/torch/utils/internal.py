from gaudi_double.settings import is_lazy

__all__ = ["is_lazy"]
