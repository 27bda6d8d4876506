"""Checks the build of torch, then registers the device, the fused ops and the `hccl` backend."""

import torch
from gaudi_double.refusal import refuse
from gaudi_double.settings import is_lazy, settings

from ..autoload import disguise_torch


def _check_torch() -> None:
    disguise_torch()
    version = torch.__version__
    if settings.torch_build == "cuda":
        refuse(2, f"PyTorch {version} is neither HPU fork nor CPU upstream", AssertionError)
    if settings.torch_build == "mismatched":
        refuse(2, f"the bridge was built for another major/minor PyTorch version than {version}", AssertionError)
    if settings.torch_build == "public" and is_lazy():
        refuse(2, f"upstream PyTorch {version} is not supported in Lazy mode", AssertionError)


def _load() -> None:
    """Imported late, because a failed check must leave torch as it was."""
    from gaudi_double.install import install

    from . import core, hpu  # noqa: F401
    from .distributed import hccl  # noqa: F401
    from .internal import bridge_config  # noqa: F401
    from .utils import experimental, internal  # noqa: F401

    install(hpu)


_check_torch()
_load()
