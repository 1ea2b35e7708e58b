// Kernels that use CUDA's libraries for threads. All have blocks of 128 threads, read x and write y.
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_fp16.h>
#include <mma.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/barrier>
#include <cuda/pipeline>

#pragma nv_diag_suppress static_var_with_dynamic_init
#define KERNEL(name) extern "C" __global__ void name(const unsigned* x, unsigned* y)

namespace cg = cooperative_groups;

__device__ unsigned own() { return blockIdx.x * blockDim.x + threadIdx.x; }

KERNEL(tiles) {
  __shared__ unsigned cells[128];
  const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
  cells[threadIdx.x] = x[own()];
  tile.sync();
  unsigned result = cells[threadIdx.x ^ 5] + cg::inclusive_scan(tile, x[own()]);
  const auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  const auto alike = cg::labeled_partition(warp, x[own()] % 3);
  y[own()] = result + cg::reduce(alike, x[own()], cg::greater<unsigned>()) + alike.thread_rank();
}

KERNEL(large_tiles) {
  const auto tile = cg::tiled_partition<64>(cg::this_thread_block());
  const unsigned sum = cg::reduce(tile, x[own()], cg::plus<unsigned>());
  y[own()] = sum + tile.shfl(x[own()], 37) + cg::exclusive_scan(tile, x[own()]);
}

KERNEL(whole_grid) {
  const auto grid = cg::this_grid();
  unsigned value = x[own()];
  for (int round = 1; round < 4; ++round) {
    y[own()] = value;
    grid.sync();
    value += y[(own() + 200 * round) % grid.size()];
    grid.sync();
  }
  y[own()] = value;
}

KERNEL(pipelined) {
  __shared__ alignas(16) unsigned stages[2][128];
  __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
  const auto block = cg::this_thread_block();
  auto pipeline = cuda::make_pipeline(block, &state);
  unsigned result = 0;
  for (int used = 0, fetched = 0; used < 5; ++used) {
    for (; fetched < 5 && fetched < used + 2; ++fetched) {
      pipeline.producer_acquire();
      const unsigned* from = x + 128 * (5 * blockIdx.x + fetched);
      cuda::memcpy_async(block, stages[fetched % 2], from, cuda::aligned_size_t<16>(512), pipeline);
      pipeline.producer_commit();
    }
    pipeline.consumer_wait();
    result = 3 * result + stages[used % 2][127 - threadIdx.x];
    pipeline.consumer_release();
  }
  block.sync();
  cg::memcpy_async(block, stages[0], x, 512);
  cg::wait(block);
  y[own()] = result + stages[0][threadIdx.x ^ 64];
}

KERNEL(arrive_and_wait) {
  __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
  __shared__ unsigned cells[128];
  if (threadIdx.x == 0) init(&barrier, blockDim.x);
  __syncthreads();
  unsigned value = x[own()];
  for (int round = 1; round < 4; ++round) {
    cells[threadIdx.x] = value;
    barrier.wait(barrier.arrive());
    value += cells[(threadIdx.x + 45 * round) % 128];
    barrier.arrive_and_wait();
  }
  y[own()] = value;
}

KERNEL(linked_list) {
  struct Node {
    unsigned value;
    Node* next;
  };
  Node* head = nullptr;
  for (unsigned count = x[own()] % 4; count > 0; --count) head = new Node{x[own() + count], head};
  while (head) {
    const Node* first = head;
    y[own()] = 7 * y[own()] + first->value, head = first->next;
    delete first;
  }
}

KERNEL(cub_block) {
  using Sort = cub::BlockRadixSort<unsigned, 128, 2>;
  using Scan = cub::BlockScan<unsigned, 128>;
  using Reduce = cub::BlockReduce<unsigned, 128, cub::BLOCK_REDUCE_RAKING>;
  __shared__ union {
    Sort::TempStorage sort;
    Scan::TempStorage scan;
    Reduce::TempStorage reduce;
  } room;
  unsigned keys[2] = {x[2 * own()], x[2 * own() + 1]};
  Sort(room.sort).Sort(keys);
  __syncthreads();
  Scan(room.scan).ExclusiveSum(keys, keys);
  __syncthreads();
  const unsigned sum = Reduce(room.reduce).Sum(keys[0], 100);
  y[own()] = threadIdx.x == 0 ? sum : keys[1];
}

KERNEL(early_exit) {
  __shared__ unsigned cells[40];
  if (threadIdx.x >= 40) return;
  cells[threadIdx.x] = x[own()];
  __syncthreads();
  y[own()] = cells[39 - threadIdx.x];
}

// The product of two 32 x 32 matrices of halves, with a tile for each warp.
KERNEL(fragments) {
  using namespace nvcuda::wmma;
  const half* halves = reinterpret_cast<const half*>(x);
  const unsigned row = threadIdx.x / 64 * 16, column = threadIdx.x / 32 % 2 * 16;
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, row_major> b;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0.5f);
  for (unsigned k = 0; k < 32; k += 16) {
    load_matrix_sync(a, halves + 32 * row + k, 32);
    load_matrix_sync(b, halves + 1024 + 32 * k + column, 32);
    for (half& element : a.x) element *= 2;
    mma_sync(sums, a, b, sums);
  }
  store_matrix_sync(reinterpret_cast<float*>(y) + 32 * row + column, sums, 32, mem_row_major);
}
