#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// Each block takes the value of the next, once all have added 1 to their own.
extern "C" __global__ void rotate(int* x) {
    x[blockIdx.x] += 1;
    cg::this_grid().sync();
    int next = x[(blockIdx.x + 1) % gridDim.x];
    cg::this_grid().sync();
    x[blockIdx.x] = next;
}

// The two blocks of a cluster exchange their values through shared memory. This and the rest need Hopper.
#if __CUDA_ARCH__ >= 900
extern "C" __global__ void exchange(int* x) {
    __shared__ int mine;
    cg::cluster_group cluster = cg::this_cluster();
    mine = x[blockIdx.x];
    cluster.sync();
    x[blockIdx.x] = *cluster.map_shared_rank(&mine, cluster.block_rank() ^ 1);
    cluster.sync();
}

// It lets the next kernel start at once, and is slow to write.
extern "C" __global__ void count(int* x) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
    int old = x[blockIdx.x];
    __nanosleep(20000);
    x[blockIdx.x] = old + 1;
}

// The compiler reads `x` through the non-coherent cache, and the assembler would do that before the wait.
extern "C" __global__ void look(const int* __restrict__ x, int* __restrict__ sum) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    *sum += *x;
}

struct alignas(64) Map {
    char bytes[128];
};

// Copies the tile of 8 rows and 16 columns at (16, 8) in `from` to (0, 0) in `to`.
extern "C" __global__ void move_tile(const __grid_constant__ Map from, const __grid_constant__ Map to) {
    alignas(128) __shared__ float tile[8 * 16];
    __shared__ unsigned long long barrier;
    unsigned at = __cvta_generic_to_shared(tile), arrival = __cvta_generic_to_shared(&barrier);
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.init.shared::cta.b64 [%1], 1;\n"
        "fence.proxy.async;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%1], 512;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {%4, %5}], [%1];\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;\n"
        "@!done bra again;\n"
        "fence.proxy.async;\n"
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%3, {%6, %6}], [%0];\n"
        "cp.async.bulk.commit_group;\n"
        "cp.async.bulk.wait_group 0; }"
        :
        : "r"(at), "r"(arrival), "l"(&from), "l"(&to), "r"(16), "r"(8), "r"(0)
        : "memory");
}
#endif
