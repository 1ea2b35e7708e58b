// What the kernels for tensor cores share.

// Adds the product of a matrix of 16 by 16 and one of 16 by 8 to sums in `f32`. Each lane of the warp has a part of all three.
__device__ void multiply_add(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

extern __shared__ __align__(128) float shared[];

// The address of a chunk of 16 bytes in a line of shared memory, which has at least eight. The chunks of neighbouring
// lines are permuted differently, so that a matrix of them lies in all banks.
__device__ u32 shared_chunk(u32 line_offset, u32 line, u32 chunk) {
    return (u32)__cvta_generic_to_shared(shared) + line_offset + (chunk ^ line % 8) * 16;
}

// Loads four matrices of 8 chunks. Each lane names one chunk, and gets a word of each matrix.
template <bool TRANSPOSED> __device__ void load_matrices(u32 (&b)[4], u32 address) {
    if (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"(address) : "memory");
}

// Copies a chunk to shared memory in the background. Unless it `exists`, this reads nothing and stores zeros.
__device__ void start_copy(u32 to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
__device__ void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for all of this lane's groups of copies but the last `LEFT`.
template <u32 LEFT> __device__ void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }
