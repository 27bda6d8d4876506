"""Spares Triton's interpreter the work that no result depends on, which is most of its time."""

from dataclasses import replace
from types import SimpleNamespace

from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


def quicken():
    # It computes whether each integer operation overflows, and reads the answer only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _redirect_once()
    _describe_each_type_once()


def _redirect_once():
    """It redirects the whole language at every call of a kernel or device function, and back after every launch."""
    redirect, redirected, semantic = interpreter._patch_lang, set(), TritonSemantic(interpreter.interpreter_builder)

    def redirect_for_good(function):
        if function.__module__ not in redirected:
            redirect(function)
            redirected.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    def redirect_builtin(owner, name, builtin, *_):
        def call(*arguments, _semantic=None, **options):
            return builtin(*arguments, _semantic=semantic, **options)

        setattr(owner, name, call)

    interpreter._patch_lang, interpreter._patch_attr = redirect_for_good, redirect_builtin


def _describe_each_type_once():
    """Every operation builds and checks the types and shapes of its operands afresh. Triton's own answers are kept."""
    make_type, make_tensor = core.block_type.__init__, core.tensor.__init__
    numpy_dtype, broadcast = interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value
    types, tensors, shapes, dtypes = {}, {}, {}, {}

    def known_type(self, element_ty, shape):
        key = element_ty.name, *shape
        if key not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None, "shape": shapes.setdefault(str(self.shape), self.shape)}
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def known_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    def broadcast_unless_equal(self, left, right):
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    core.block_type.__init__, core.tensor.__init__ = known_type, known_tensor
    interpreter._get_np_dtype, TritonSemantic.broadcast_impl_value = known_dtype, broadcast_unless_equal
