// residual + gate * RMSNorm(x), for models that norm a layer's output before they add it (Z-Image).
// Without a residual it is the norm alone, for the queries of cross-attention.
//
// Tile:     A block takes one row, and a thread 8 columns at a time.
// Pipeline: One pass sums the squares. A second, which finds x in the cache, scales, adds and stores.
// Why:      The norm needs a whole row, and a GEMM's tile has only part of one, so this cannot be an epilogue.
#include "block_sum.cuh"
#include "row_vectors.cuh"

static_assert(LAUNCH_THREADS == THREADS && THREADS % 32 == 0, "block_sum adds whole warps");
static_assert(alignof(Run<8>) == 16, "rows and vectors are aligned to 16 bytes");

extern "C" __global__ void __launch_bounds__(THREADS) norm_residual(const __grid_constant__ NormResidualArguments a) {
    const u64 start = u64(blockIdx.x) * a.width;
    float squares = 0;
    griddep_wait();
#pragma unroll 4
    for (int column = threadIdx.x * 8; column < a.width; column += THREADS * 8) {
        if (a.residual) prefetch_l2(a.residual + start + column);
        squares += sum_of_squares(load_run<8>(a.x + start + column));
    }
    const float scale = rsqrtf(block_sum<0>(squares) / a.width + a.eps);

    const Scalar* gates = vector_of(a.gate, blockIdx.x);
    for (int column = threadIdx.x * 8; column < a.width; column += THREADS * 8) {
        const Run<8> x = load_run<8>(a.x + start + column), residual = a.residual ? load_run<8>(a.residual + start + column) : Run<8>{};
        const Run<8> weight = load_run<8>(a.weight + column), gate = gates ? load_run<8>(gates + column) : Run<8>{};
        float sums[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i] = fmaf(x[i] * scale * weight[i], gates ? gate[i] : 1.f, residual[i]);
        store_run(a.out + start + column, sums);
    }
}
