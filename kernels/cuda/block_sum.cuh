// A sum over all threads of a block.
#pragma once
#include "scalar.cuh"

// Each value of USE has shared memory of its own, so that two sums need no barrier between them.
template <int USE>
INLINE float block_sum(float value) {
    __shared__ float sums[THREADS / 32];
    value = warp_sum(value);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    float total = 0;
#pragma unroll
    for (int i = 0; i < THREADS / 32; ++i) total += sums[i];
    return total;
}

INLINE float sum_of_squares(const Run<8>& run) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(run[i], run[i], squares);
    return squares;
}
