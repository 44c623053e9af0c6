// One or two linear layers for one token, in one launch: a block's modulation, or a step of text generation.
//
// Tile:     A block takes `rows` weight rows. A team of warps takes a whole row, and each warp SPAN columns of it.
// Pipeline: Every block quantizes the token for itself while its first weights are on their way. A warp then keeps
//           its columns of the token in registers and goes down the rows with dp4a, DEPTH rows in flight.
// Why:      The time is that of reading the weight and of launching. Tensor cores would not shorten the first,
//           and a `prepare` would double the second.
#include "decode.cuh"
#include "epilogue.cuh"
#include "rotate.cuh"

constexpr int SPAN = 32 * 32;

static_assert((BITS >= 3 && BITS <= 6) || BITS == 8, "the widths that a Chunk decodes");
static_assert(LAUNCH_THREADS == 32 * WARPS && WARPS <= 32, "one warp gathers the peaks of all");
static_assert(MAX_COLUMNS == 512 * WARPS, "each thread quantizes one run of the token");
static_assert(MAX_COLUMNS % SPAN == 0 && MAX_COLUMNS / SPAN <= WARPS, "the widest row takes whole warps of one block");
static_assert(MAX_ROWS <= 32 * WARPS, "each thread stores one output");
static_assert(DEPTH >= 1, "a row is in flight");

INLINE int dot(uint4 a, uint4 b, int sum) {
    sum = __dp4a(int(a.y), int(b.y), __dp4a(int(a.x), int(b.x), sum));
    return __dp4a(int(a.w), int(b.w), __dp4a(int(a.z), int(b.z), sum));
}

// Returns the token's scale.
INLINE float quantize_token(const GemvArguments& a, Run<16> run, int k, uint4* token) {
    __shared__ u32 peaks[WARPS];
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    float held[16];
    u32 peak = 0;
    if (warp * 512 < k) {
#pragma unroll
        for (int i = 0; i < 16 && a.activation == SILU; i += 2) run.set(i, silu(run[i]), silu(run[i + 1]));
        rotate64(run, held);
        if (a.rotation == 256) mix_across_lanes(held, 4);
        peak = warp_max(peak_bits(held));
    }
    if (lane == 0) peaks[warp] = peak;
    __syncthreads();
    const auto [scale, factor] = Rounding(warp_max(peaks[lane % WARPS]), a.rotation);
    if (threadIdx.x * 16 < k) store_int8(reinterpret_cast<u8*>(token), threadIdx.x * 16, held, factor, false);
    __syncthreads();
    return scale;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gemv(const __grid_constant__ GemvArguments a) {
    __shared__ uint4 token[MAX_COLUMNS / 16];
    __shared__ int parts[MAX_COLUMNS / SPAN][MAX_ROWS];
    const bool is_second = blockIdx.x >= a.first_blocks;
    const Output& o = is_second ? a.second.output : a.first.output;
    const Weight w = is_second ? a.second.weight : a.first.weight;
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    const Run<16> run = threadIdx.x * 16 < w.k ? load_run<16>(a.x + threadIdx.x * 16) : Run<16>{};

    // Warps that fill no team take no rows.
    const u32 first = (blockIdx.x - is_second * a.first_blocks) * a.rows, rows = min(a.rows, w.n - first);
    const u32 team = (u32(w.k) + SPAN - 1) / SPAN, teams = WARPS / team, own = warp % team * SPAN + 32 * lane;
    const u32 column = min(own, w.k - 32);
    u32 row = warp < teams * team ? warp / team : rows;
    Chunk<BITS> ahead[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
        if (row + i * teams < rows) ahead[i] = Chunk<BITS>::load(w, first + row + i * teams, column);
    const float2 terms = column_terms(o, threadIdx.x < rows ? first + threadIdx.x : w.n);

    const uint4* table = has_codebook(BITS) ? level_table<BITS>(w) : nullptr;
    const float scale = quantize_token(a, run, w.k, token);
    const uint4 x[2] = {own < w.k ? token[own / 16] : uint4{}, own < w.k ? token[own / 16 + 1] : uint4{}};

    while (row < rows) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i, row += teams) {
            if (row >= rows) break;
            uint4 units[2];
            ahead[i].decode(units, table);
            if (row + DEPTH * teams < rows) ahead[i] = Chunk<BITS>::load(w, first + row + DEPTH * teams, column);
            const int sum = warp_sum(dot(units[1], x[1], dot(units[0], x[0], 0)));
            if (lane == 0) parts[warp % team][row] = sum;
        }
    }
    __syncthreads();
    if (threadIdx.x >= rows) return;
    int total = 0;
#pragma unroll 1
    for (int i = 0; i < team; ++i) total += parts[i][threadIdx.x];
    store(o, 0, first + threadIdx.x, fmaf(float(total) * scale, terms.x, terms.y));
}
