"""Structs that Python fills by name and a kernel reads. The C side is generated from the Python class."""

from __future__ import annotations

import ctypes
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

Int = Annotated[int, "int", ctypes.c_int32]
Unsigned = Annotated[int, "u32", ctypes.c_uint32]
Long = Annotated[int, "u64", ctypes.c_uint64]
Float = Annotated[float, "float", ctypes.c_float]
# Device addresses, where 0 is null. A scalar has the dtype of the activations.
Bytes = Annotated[int, "const u8*", ctypes.c_uint64]
BytesOut = Annotated[int, "u8*", ctypes.c_uint64]
Ints = Annotated[int, "const int*", ctypes.c_uint64]
Floats = Annotated[int, "const float*", ctypes.c_uint64]
FloatsOut = Annotated[int, "float*", ctypes.c_uint64]
Scalars = Annotated[int, "const Scalar*", ctypes.c_uint64]
ScalarsOut = Annotated[int, "Scalar*", ctypes.c_uint64]

MapWords = ctypes.c_uint64 * 16
TensorMap = Annotated[Any, "TensorMap", MapWords]  # aligned to 64 bytes, so these go first in their struct

Struct = TypeVar("Struct", bound=type[ctypes.Structure])

_declarations = ['#pragma once\n#include "scalar.cuh"\n\nstruct alignas(64) TensorMap { u64 opaque[16]; };']


def launch_struct(struct: Struct) -> Struct:
    """Lay out the annotated fields. With -DCHECK_LAYOUT, the compiler checks its own layout against this one."""
    name, fields, members = struct.__name__, [], []
    for field, hint in get_type_hints(struct, include_extras=True).items():
        if not field.startswith("_"):
            _, c_name, c_type = get_args(hint) or (None, hint.__name__, hint)
            if c_name == "array":
                members.append(f"    {c_type._type_.__name__} {field}[{c_type._length_}];\n")
            else:
                members.append(f"    {c_name} {field};\n")
            fields.append((field, c_type))

    unpadded = ctypes.sizeof(type(name, (ctypes.Structure,), {"_fields_": fields}))
    alignment = 64 if any(c_type is MapWords for _, c_type in fields) else 1
    struct._fields_ = [*fields, ("_padding", ctypes.c_char * (-unpadded % alignment))]

    checks = [f"sizeof({name}) == {ctypes.sizeof(struct)}"]
    checks += [f"__INTADDR__(&(({name}*)0)->{field}) == {getattr(struct, field).offset}" for field, _ in fields]
    asserts = "".join(f'static_assert({check}, "Python lays out {name} differently");\n' for check in checks)
    _declarations.append(f"struct {name} {{\n{''.join(members)}}};\n#ifdef CHECK_LAYOUT\n{asserts}#endif")
    return struct


def header() -> str:
    """The text of "arguments.cuh"."""
    return "\n\n".join(_declarations)
