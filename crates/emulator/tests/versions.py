"""Checks what the driver of CUDA 12.0 lacks and refuses. Run it under `--cuda 12.0 --gpus 2`."""

import ctypes
import subprocess
from ctypes import byref

query = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
assert subprocess.check_output(query, text=True) == "8.0, 525.00\n" * 2

driver, version, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
assert driver.cuDriverGetVersion(byref(version)) == 0 and version.value == 12000
for name, exists in (
    ("cuLibraryUnload", True),
    ("cuCtxSetFlags", False),
    ("cuGreenCtxCreate", False),
):
    assert hasattr(driver, name) == exists, name
    assert driver.cuGetProcAddress_v2(name.encode(), byref(handle), 12000, 0, None) == 0
    assert bool(handle) == exists, name
assert driver.cuGetProcAddress_v2(b"cuInit", byref(handle), 12010, 0, None) == 1

assert driver.cuInit(0) == driver.cuCtxCreate_v2(byref(handle), 0, 1) == 0
ptx = b".version 8.%d\n.target sm_80\n.address_size 64\n"
for image, status in (
    (ptx % 0, 0),
    (ptx % 1, 222),
    (b"\x7fELF\2\1\1", 209),
    (b"\x50\xed\x55\xba\1", 209),
):
    assert driver.cuModuleLoadData(byref(handle), image) == status, image
