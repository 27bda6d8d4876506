"""Which ops the bridge runs on the card, and which it keeps inside a compiled graph (data/bridge-ops.json)."""

from functools import cache, reduce

import torch
from torch import Tensor
from torch._ops import OpOverload

from .settings import data_file
from .tensors import tensors_in

_COMPILES = data_file("bridge-ops.json")["compiles"]
ON_DEVICE = _COMPILES | data_file("bridge-ops.json")["splits_only"]
_SAME_KERNEL = {"_index_put_impl": "index_put", "__ilshift__": "__lshift__", "__irshift__": "__rshift__"}


def family(name: str) -> str:
    """Return the name that an op's functional, in-place and out forms share, given `namespace::name.overload`."""
    name = name.partition("::")[2].partition(".")[0]
    name = name if name.endswith("__") else name.removesuffix("_")
    return _SAME_KERNEL.get(name, name)


@cache
def family_of(op: OpOverload) -> str:
    return family(op.name())


def working_dtype(op: OpOverload, args: tuple, result: object) -> str:
    """Return the dtype in which the card's kernel would work, as the data file spells it."""
    inputs, outputs = list(tensors_in(args)), list(tensors_in(result))
    if torch.Tag.pointwise not in op.tags or not inputs:
        dtype = (inputs or outputs)[0].dtype
    elif outputs[0].dtype != torch.bool:
        dtype = outputs[0].dtype
    else:
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in inputs))
    name = str(dtype).removeprefix("torch.")
    return "float8" if name.startswith("float8") else name.replace("uint8", "int8")


def why_not_on_device(op: OpOverload, args: tuple, kwargs: dict, result: object) -> str | None:
    if op.namespace != "aten":
        return "the bridge has no such op" if op.namespace == "prims" else None
    name = family_of(op)
    if name not in ON_DEVICE or (name in ("mm", "bmm", "addmm", "baddbmm") and "dtype" in op._overloadname):
        return "the bridge has no such op"
    if (dtype := working_dtype(op, args, result)) not in ON_DEVICE[name]:
        return f"the bridge has no {dtype} kernel"
    if name == "index_reduce" and (args[1], args[4], kwargs.get("include_self", True)) != (0, "amax", True):
        return "the bridge has only amax along dimension 0, including self"
    return None


def why_graph_splits(op: OpOverload, args: tuple, kwargs: dict, result: object) -> str | None:
    if reason := why_not_on_device(op, args, kwargs, result):
        return reason
    name = family_of(op)
    if op.namespace == "aten" and name not in _COMPILES:
        return "it never compiles"
    if any(isinstance(arg, float) and arg != arg for arg in args):
        return "a NaN scalar does not compile"
    if name == "permute" and result.dtype == torch.int64:
        return "it does not compile for int64"
    if name in ("index", "index_put") and any(index is None for index in args[1]):
        return "it skips a dimension"
    if has_data_dependent_shape(op, args):
        return "its shape depends on the data"
    if name in ("_to_copy", "copy") and len({tensor.device.type for tensor in tensors_in((args, result))}) > 1:
        return "it moves data between host and card"
    return None


def has_data_dependent_shape(op: OpOverload, args: tuple) -> bool:
    name = family_of(op)
    if name in ("index", "index_put"):
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if name == "one_hot":
        return len(args) < 2 or args[1] < 0
    return torch.Tag.dynamic_output_shape in op.tags
