// Mistakes in the use of the driver. `planted.cu` explains the comments.
#include "../driver.h"

static const bool fixed = getenv("FIXED");

// reports unordered: an event that is recorded in stream 1 after cuMemsetD32Async, and that stream 2 waits for
CASE(a_wait_for_the_wrong_word) {
    start();
    CUstream first = stream(), second = stream();
    CUdeviceptr array = filled(0), flags = filled(0);
    OK(cuMemsetD32Async(array, 1, N, first));  // named
    OK(cuStreamWriteValue32(first, flags, 1, 0));
    OK(cuStreamWaitValue32(second, flags + (fixed ? 0 : 4), fixed, CU_STREAM_WAIT_VALUE_EQ));
    OK(cuMemsetD32Async(array, 2, N, second));  // named
    OK(cuCtxSynchronize());
}

// reports unordered: missing: a wait for stream 1 before cuMemUnmap
CASE(memory_that_is_unmapped_while_in_use) {
    start();
    Pages pages;
    CUstream on = stream();
    CUdeviceptr array = pages.mapped();
    OK(cuMemsetD32Async(array, 1, N, on));  // named
    if (fixed) OK(cuStreamSynchronize(on));
    OK(cuMemUnmap(array, pages.size));  // named
}

// reports out-of-bounds: device 1's access to this mapping
CASE(a_mapping_that_a_peer_may_not_use) {
    start(1);
    Pages pages;
    CUdeviceptr array = pages.mapped();
    if (fixed) OK(pages.allow(array, 1, 1));
    OK(launch(load(), nullptr, array, filled(1), 1));  // named
    GIVES(fixed ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}

// reports read-only: may only be read
CASE(a_write_to_a_mapping_that_may_only_be_read) {
    start();
    Pages pages;
    CUdeviceptr array = pages.mapped();
    if (!fixed) OK(pages.allow(array, 1, 0, CU_MEM_ACCESS_FLAGS_PROT_READ));
    OK(launch(load(), nullptr, array, filled(1), 1));  // named
    GIVES(fixed ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
}

// reports unordered: two operations touch the same bytes
CASE(a_wait_for_another_context) {
    CUcontext primary = start();
    CUdeviceptr array = filled(0);
    OK(cuMemsetD32Async(array, 1, N, stream()));  // named
    if (!fixed) new_context();
    OK(cuCtxSynchronize());
    OK(cuCtxSetCurrent(primary));
    OK(cuMemsetD32Async(array, 2, N, stream()));  // named
}
