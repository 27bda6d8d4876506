"""One mechanism that chooses the implementation of every operation, before any graph is built."""

import importlib
import importlib.util
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from hpu_runtime.core.errors import InputError, require_choice
from hpu_runtime.platforms.interface import Platform

Kernel = TypeVar("Kernel")

OPERATIONS = ("attention", "linear", "norm", "rotary", "activation", "sampling")
_FAMILIES = ("auto", "static", "triton", "ragged", "packed")


@dataclass(frozen=True)
class Implementation:
    """`target` is "module:name", imported only if chosen. `objection` says why it cannot serve a case."""

    target: str
    objection: Callable[["Kernels", Any], str | None] = lambda kernels, case: None


@dataclass(frozen=True)
class Operation(Generic[Kernel]):
    name: str
    implementations: Mapping[str, Implementation]  # best first


@dataclass(frozen=True)
class Choice:
    implementation: str
    passed_over: Mapping[str, str]  # the better ones, each with its objection


class Kernels:
    """Reads a setting such as "auto", "triton" or "static,attention=triton", and records what it chose."""

    def __init__(self, platform: Platform, dtype: torch.dtype, setting: str = "auto") -> None:
        self.platform = platform
        self.dtype = dtype
        self.choices: dict[str, Choice] = {}
        self._family = "auto"
        self._overrides: dict[str, str] = {}
        for part in str(setting).split(","):
            operation, _, family = (word.strip() for word in part.rpartition("="))
            require_choice("kernels", family, _FAMILIES)
            if operation:
                require_choice("an operation in kernels", operation, OPERATIONS)
                self._overrides[operation] = family
            else:
                self._family = family

    def choose(self, operation: Operation[Kernel], case: object = None) -> Kernel:
        wanted = self._overrides.get(operation.name, self._family)
        if wanted not in ("auto", *operation.implementations):
            if operation.name in self._overrides:
                require_choice(f"kernels for {operation.name}", wanted, operation.implementations)
            wanted = "static"
        objections: dict[str, str] = {}
        for name in operation.implementations if wanted == "auto" else [wanted]:
            implementation = operation.implementations[name]
            objection = implementation.objection(self, case)
            if objection is None:
                self.choices[operation.name] = Choice(name, objections)
                module, _, attribute = implementation.target.partition(":")
                return getattr(importlib.import_module(module), attribute)
            objections[name] = objection
        reasons = "; ".join(f"{name} {objection}" for name, objection in objections.items())
        raise InputError(f"no implementation of {operation.name} can run here: {reasons}; use kernels='auto'")

    def asked_for(self, family: str) -> bool:
        return family in (self._family, *self._overrides.values())


def cpu_objection(kernels: Kernels, case: object = None) -> str | None:
    return None if kernels.platform.name == "cpu" else "needs the CPU"


def triton_objection(kernels: Kernels, case: object = None) -> str | None:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1" and kernels.asked_for("triton")
    if kernels.platform.name != "cuda" and not interpreted:
        return "needs a CUDA device"
    if importlib.util.find_spec("triton") is None:
        return "is not installed (pip install triton)"
    if not interpreted and torch.cuda.get_device_capability(kernels.platform.device) < (8, 0):
        return "needs compute capability 8.0 or later"
    return None
