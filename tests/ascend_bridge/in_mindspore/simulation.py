"""Import this first, to compile for the chip that the stand-in libraries name, and to run nothing."""

import ctypes
import os
from pathlib import Path

import mindspore
from mindspore._c_expression import MSContext

# Once simulation is on, MindSpore no longer asks the libraries for the chip's name.
CHIP = MSContext.get_instance().get_ascend_soc_version()
os.environ["MS_SIMULATION_LEVEL"] = "0"


def jit_level():
    """The level that graphs are compiled at. Only C++ knows the default, and only while it compiles."""
    core = ctypes.CDLL(str(Path(mindspore.__file__).parent / "lib/libmindspore_core.so"))
    context, level = (ctypes.c_void_p * 2)(), ctypes.c_char_p()
    core._ZN9mindspore9MsContext11GetInstanceEv(context)

    @mindspore.constexpr
    def read_level():
        core._ZNK9mindspore9MsContext11GetJitLevelEv(ctypes.byref(level), ctypes.c_void_p(context[0]))
        return 1

    class Probe(mindspore.nn.Cell):
        def construct(self, x):
            return x + read_level()

    Probe().compile(mindspore.Tensor([1.0]))
    return level.value.decode()
