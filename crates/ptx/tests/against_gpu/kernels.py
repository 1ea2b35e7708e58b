"""kernels.py FOLDER: writes three Triton kernels for an A100, as PTX with their shared memory."""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

ROWS, DIM, COLUMNS = tl.constexpr(128), tl.constexpr(64), tl.constexpr(100)


@triton.jit
def matmul(x, y):
    """A times the transpose of B, where both have ROWS rows of 3 DIM."""
    rows = tl.program_id(0) // 2 * 64 + tl.arange(0, 64)
    columns = tl.program_id(0) % 2 * 64 + tl.arange(0, 64)
    sums = tl.zeros((64, 64), tl.float32)
    for start in tl.range(0, 3 * DIM, 32, num_stages=3):
        along = start + tl.arange(0, 32)[None, :]
        a = tl.load(x + rows[:, None] * 3 * DIM + along, eviction_policy="evict_last")
        b = tl.load(x + (ROWS + columns[:, None]) * 3 * DIM + along)
        sums = tl.dot(a, tl.trans(b), sums)
    tl.store(y + rows[:, None] * ROWS + columns[None, :], sums, eviction_policy="evict_first")


@triton.jit
def softmax(x, y):
    places = tl.program_id(0) * COLUMNS + tl.arange(0, 128)
    inside = tl.arange(0, 128) < COLUMNS
    row = tl.load(x + places, inside, -float("inf"), eviction_policy="evict_first")
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + places, weights / tl.sum(weights, 0), inside)


@triton.jit
def attention(x, y):
    """Causal, on ROWS queries, keys and values of DIM that follow each other."""
    queries, along = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, DIM)[None, :]
    q = tl.load(x + queries[:, None] * DIM + along)
    greatest, total = tl.full((64,), -float("inf"), tl.float32), tl.zeros((64,), tl.float32)
    sums = tl.zeros((64, DIM), tl.float32)
    for start in tl.range(0, tl.program_id(0) * 64 + 64, 32, num_stages=2):
        keys = start + tl.arange(0, 32)
        scores = tl.dot(q, tl.trans(tl.load(x + (ROWS + keys[:, None]) * DIM + along))) / 8
        scores = tl.where(keys[None, :] <= queries[:, None], scores, -float("inf"))
        new = tl.maximum(greatest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new[:, None]), tl.exp(greatest - new)
        values = tl.load(x + (2 * ROWS + keys[:, None]) * DIM + along)
        sums = tl.dot(weights.to(tl.float16), values, sums * fade[:, None])
        greatest, total = new, total * fade + tl.sum(weights, 1)
    tl.store(y + queries[:, None] * DIM + along, sums / total[:, None])


for kernel, given in [(matmul, "*fp16"), (softmax, "*fp32"), (attention, "*fp16")]:
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(2)}
    source = triton.compiler.ASTSource(kernel, {"x": given, "y": "*fp32"}, attrs=aligned)
    compiled = triton.compile(source, target=GPUTarget("cuda", 80, 32))
    Path(sys.argv[1], f"{kernel.__name__}.ptx").write_text(compiled.asm["ptx"])
    Path(sys.argv[1], f"{kernel.__name__}.shared").write_text(str(compiled.metadata.shared))
