"""The entry point that `import torch` calls."""

import os
import sys

from gaudi_double.settings import settings


def disguise_torch() -> None:
    """Make the installed torch report the simulated build."""
    torch = sys.modules["torch"]
    torch.__version__ = type(torch.__version__)(settings.torch_version)
    torch.version.__version__ = settings.torch_version
    if settings.torch_build == "cuda":
        torch.version.cuda = "12.8"


def autoload() -> None:
    disguise_torch()
    by_default = "1" if os.environ.get("PT_HPU_LAZY_MODE", "0") != "1" else "0"
    if os.environ.get("PT_HPU_AUTOLOAD", by_default) == "1" and "habana_frameworks.torch" not in sys.modules:
        import habana_frameworks.torch  # noqa: F401
