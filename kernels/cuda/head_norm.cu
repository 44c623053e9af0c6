// RMSNorm or LayerNorm of attention heads, read where they lie in the output of a q, k and v layer.
//
// Tile:     A thread takes 8 columns, and 4 to 32 neighbouring lanes a head.
// Pipeline: One load, sums by shuffles, one store.
// Why:      Torch copies the heads out and gives each a whole block, which leaves most of the bandwidth unused.
#include "arguments.cuh"

static_assert(LAUNCH_THREADS == 256, "a block takes whole heads, of at most one warp each");
static_assert(alignof(Run<8>) == 16, "heads and the weight are aligned to 16 bytes");

extern "C" __global__ void __launch_bounds__(256) head_norm(const HeadNormArguments a) {
    const u64 thread = u64(blockIdx.x) * 256 + threadIdx.x;
    const u32 lanes = 1 << a.lanes_log2, head = thread >> a.lanes_log2, column = (threadIdx.x & lanes - 1) * 8;
    const u32 above = head / a.inner, outer = above / a.middle;
    const u64 at = outer * a.outer_stride + above % a.middle * a.middle_stride + head % a.inner * a.inner_stride;
    Run<8> run = outer < a.outer ? load_run<8>(a.x + at + column) : Run<8>{};
    const Run<8> weight = a.weight ? load_run<8>(a.weight + column) : Run<8>{};

    auto mean_of = [&](auto term) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) sum += term(i);
        for (u32 distance = lanes / 2; distance; distance /= 2) sum += __shfl_xor_sync(WARP, sum, distance);
        return sum / (8 * lanes);
    };
    const float mean = a.centred ? mean_of([&](int i) { return run[i]; }) : 0;
    const float scale = rsqrtf(mean_of([&](int i) { return (run[i] - mean) * (run[i] - mean); }) + a.eps);
    auto normed = [&](int i) { return (run[i] - mean) * scale * (a.weight ? weight[i] : 1.f); };
#pragma unroll
    for (int i = 0; i < 8; i += 2) run.set(i, normed(i), normed(i + 1));
    if (outer < a.outer) reinterpret_cast<Run<8>*>(a.out)[thread] = run;
}
