// RMSNorm of attention heads, read where they lie in the output of a q, k and v layer. A thread takes 8 columns.
#include "scalar.cuh"

struct Arguments {
    Scalar* out;  // contiguous
    const Scalar* x;
    const Scalar* weight;
    u64 strides[3];
    u32 sizes[3];    // of the dimensions before the last
    int lanes_log2;  // of the threads that share a head
    float eps;
};

extern "C" __global__ void __launch_bounds__(256) head_norm(const Arguments a) {
    const u64 thread = u64(blockIdx.x) * 256 + threadIdx.x;
    const u32 lanes = 1 << a.lanes_log2, head = thread >> a.lanes_log2, column = (threadIdx.x & lanes - 1) * 8;
    const u32 above = head / a.sizes[2], outer = above / a.sizes[1];
    const u64 at = outer * a.strides[0] + above % a.sizes[1] * a.strides[1] + head % a.sizes[2] * a.strides[2];
    Run<8> run = outer < a.sizes[0] ? load_run<8>(a.x + at + column) : Run<8>{};
    const Run<8> weight = load_run<8>(a.weight + column);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(run[i], run[i], squares);
    for (u32 distance = lanes / 2; distance; distance /= 2) squares += __shfl_xor_sync(WARP, squares, distance);
    const float scale = rsqrtf(squares / (8 * lanes) + a.eps);
#pragma unroll
    for (int i = 0; i < 8; i += 2) run.set(i, run[i] * scale * weight[i], run[i + 1] * scale * weight[i + 1]);
    if (outer < a.sizes[0]) reinterpret_cast<Run<8>*>(a.out)[thread] = run;
}
