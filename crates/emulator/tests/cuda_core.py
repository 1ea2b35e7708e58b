"""Compiles and launches a kernel with NVIDIA's cuda-core. With `unordered`, a wait is left out."""

import ctypes
import sys

from cuda.core import (
    Device,
    LaunchConfig,
    LegacyPinnedMemoryResource,
    Program,
    ProgramOptions,
    launch,
)

SOURCE = """
template <typename T> __global__ void count(T *to) { to[threadIdx.x] = threadIdx.x; }
extern "C" __global__ void twice(int *values) { values[threadIdx.x] *= 2; }
"""

device = Device()
device.set_current()
options = ProgramOptions(name="kernels.cu", std="c++17", arch=f"sm_{device.arch}")
code = Program(SOURCE, "c++", options).compile("cubin", name_expressions=["count<int>"])
first, second = device.create_stream(), device.create_stream()
values, result = device.allocate(128, stream=first), LegacyPinnedMemoryResource().allocate(128)
first.sync()

shape = LaunchConfig(grid=1, block=32)
launch(first, shape, code.get_kernel("count<int>"), values)
if sys.argv[1:] != ["unordered"]:
    second.wait(first)
launch(second, shape, code.get_kernel("twice"), values)
values.copy_to(result, stream=second)
device.sync()
assert sys.argv[1:] or list((ctypes.c_int * 32).from_address(int(result.handle))) == [
    *range(0, 64, 2)
]
