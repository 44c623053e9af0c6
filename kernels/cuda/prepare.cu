// Both INT8 operands of the GEMM in one launch. Either job may be empty.
//
// Tile:     A team of warps takes a row of activations, each warp SPAN columns of it. A row that is longer than a
//           block can hold is read twice. In a decoding block, a thread takes UNITS units of one weight row.
// Pipeline: Load; norm and modulation, or an activation; rotate; find the row's peak; round and store.
// Why:      Rotating is mostly arithmetic and decoding mostly traffic, so their blocks are mixed on each SM.
//           A row's scale needs its peak, so the row waits in registers and crosses DRAM only once. Norms and long
//           rows need more registers, and so have builds of their own (NORMS, LONG_ROWS). Only the builds with
//           ODD_WIDTHS decode 3 and 5 bits, so models without them compile and fetch less code.
#include "decode_rows.cuh"
#include "input_row.cuh"
#include "rotate.cuh"

using Arguments = PrepareArguments;

static_assert(SPAN == 32 * 2 * 16, "a thread holds two runs; K is a multiple of 64");
static_assert(alignof(Run<16>) == 16, "rows, prefixes and vectors are aligned to 16 bytes");
static_assert(LAUNCH_THREADS == 32 * MAX_WARPS && MAX_WARPS <= 32, "one warp gathers the peaks of a team");
static_assert(LAUNCH_THREADS <= RESIDENT_THREADS / 2, "the largest block is within the launch bounds");
static_assert(!(NORMS && LONG_ROWS), "a build for long rows picks its norm at run time");
static_assert(RMS_NORM > SIGMOID_GATE && LAYER_NORM > RMS_NORM, "the norms are the last activations");

template <int ACTIVATION>
INLINE void quantize_rows(const Arguments& a, int block, u32* peaks, float2* moments) {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), team = warp / a.team_warps;
    const u32 leader = team * a.team_warps, member = leader + lane;
    const int index = block * a.teams + team, first = (warp - leader) * SPAN, stride = a.team_warps * SPAN;
    Row<ACTIVATION, 16> row(a.input, index);
    const int k = row.k, own = lane / 4 * 128 + lane % 4 * 16;  // its second run lies 64 columns on

    Run<16> loaded[2];
    auto load = [&](int start) { loaded[0] = row.load(start + own), loaded[1] = row.load(start + own + 64); };
    if (row.IS_NORMED) {
        float sum = 0, squares = 0;
        auto add_moments = [&](int start) {
            load(start);
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                const float value = loaded[i / 16][i % 16];
                sum += value, squares = fmaf(value, value, squares);
            }
        };
        for (int start = first + stride; LONG_ROWS && start < k; start += stride) add_moments(start);
        add_moments(first);
        sum = warp_sum(sum), squares = warp_sum(squares);
        if (lane == 0) moments[warp] = make_float2(sum, squares);
        __syncthreads();
        sum = squares = 0;
#pragma unroll 1
        for (u32 i = leader; i < leader + a.team_warps; ++i) sum += moments[i].x, squares += moments[i].y;
        row.set_moments(sum, squares);
    }

    float held[2][16];
    u32 peak = 0;
    auto transform = [&](int start) {
#pragma unroll
        for (int i = 0; i < 2; ++i) rotate64(ACTIVATION == NONE ? loaded[i] : row.activate(start + own + 64 * i, loaded[i]), held[i]);
        if (a.rotation == 256) mix_across_quads(held);
        peak = max(peak, max(peak_bits(held[0]), peak_bits(held[1])));
    };
    // The span that stays in registers goes last, and is stored first.
    int start = first;
    if (!row.IS_NORMED) load(start);
    for (; LONG_ROWS && start + stride < k; load(start += stride)) transform(start);
    transform(start);

    peak = warp_max(peak);
    if (lane == 0) peaks[warp] = peak;
    __syncthreads();
    const Rounding rounding(warp_max(lane < a.team_warps ? peaks[member] : 0), a.rotation);
    if (k && first == 0 && lane == 0) a.row_scales[index] = rounding.scale;

    u8* values = a.values + u64(index) * k;
    auto store = [&](int start) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
            if (start + own + 64 * i < k) store_int8(values, start + own + 64 * i, held[i], rounding.factor, a.interleave);
    };
    store(start);
    while (LONG_ROWS && (start -= stride) >= 0) load(start), transform(start), store(start);
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS / 2, __CUDA_ARCH__ < 800 ? 1 : 2) prepare(const __grid_constant__ Arguments a) {
    __shared__ u32 peaks[MAX_WARPS];
    __shared__ float2 moments[MAX_WARPS];
    griddep_wait();
    launch_dependents();  // only now: the GEMM reads its scales without waiting
    auto row_blocks_before = [&](int block) { return min(__umulhi(2 * block, a.row_share), a.row_blocks); };
    const int block = row_blocks_before(blockIdx.x), activation = a.input.activation;
    if (block == row_blocks_before(blockIdx.x + 1)) {
        int own = blockIdx.x - block, which = 0;
        while (own >= a.decodings[which].blocks) own -= a.decodings[which++].blocks;
        decode_block(a.decodings[which], own);
    } else if (NORMS || (LONG_ROWS && activation >= RMS_NORM)) quantize_rows<LAYER_NORM>(a, block, peaks, moments);
    else if (activation == NONE) quantize_rows<NONE>(a, block, peaks, moments);
    else if (activation == GELU_TANH) quantize_rows<GELU_TANH>(a, block, peaks, moments);
    else if (activation == SWIGLU) quantize_rows<SWIGLU>(a, block, peaks, moments);
    else if (activation == GEGLU) quantize_rows<GEGLU>(a, block, peaks, moments);
    else if (activation == GELU) quantize_rows<GELU>(a, block, peaks, moments);
    else if (activation == SIGMOID_GATE) quantize_rows<SIGMOID_GATE>(a, block, peaks, moments);
    else quantize_rows<SILU>(a, block, peaks, moments);
}
