"""The layout of the C structs of XLA's foreign function interface, from the installed jaxlib's header."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import Any

import jax

HEADER = re.sub(r"//.*", "", Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text())
SCALARS = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}


def offset(path: str) -> int:
    """Of a field in bytes, as in `CallFrame.args.size`. Names leave out `XLA_FFI_`."""
    name, *fields = path.split(".")
    struct, total = _c_type(name), 0
    for field in fields:
        struct, total = dict(struct._fields_)[field], total + getattr(struct, field).offset
    return total


def sizeof(name: str) -> int:
    return ctypes.sizeof(_c_type(name))


def api_function(name: str, *fields: str) -> tuple[int, int, tuple[int, ...]]:
    """Its offset in `XLA_FFI_Api`, the size of its struct of arguments, and where `fields` are in that."""
    arguments = f"{name}_Args"
    return offset(f"Api.{name}"), sizeof(arguments), tuple(offset(f"{arguments}.{field}") for field in fields)


@cache
def _c_type(name: str) -> Any:
    """Raises on a declaration that it does not understand, and never guesses."""
    if name.endswith("*"):
        return ctypes.c_void_p
    if not (body := re.search(rf"struct XLA_FFI_{name} {{(.*?)}}", HEADER, re.DOTALL)):
        is_32_bits = re.search(rf"(}}|typedef uint32_t) XLA_FFI_{name};", HEADER)  # an enum, or flags
        return ctypes.c_uint32 if is_32_bits else SCALARS[name]
    declarations = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\)", r"\1* \1", body[1]).replace("XLA_FFI_", "")
    pairs = (each.strip().rsplit(" ", 1) for each in declarations.split(";")[:-1])
    return type(name, (ctypes.Structure,), {"_fields_": [(field, _c_type(kind)) for kind, field in pairs]})
