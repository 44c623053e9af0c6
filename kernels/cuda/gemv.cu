// The linear layer for one token, in one launch. Every block quantizes the token for itself while its first
// weights are on their way. A warp then keeps SPAN columns of it in registers and goes down the rows.
#include "decode.cuh"
#include "output.cuh"
#include "rotate.cuh"

constexpr int HELD = MOST_COLUMNS / (512 * WARPS);  // runs of the token that a thread quantizes
constexpr int SPAN = 32 * 32;

struct Arguments {
    Output output;
    Weight weight;
    const Scalar* x;
    int rotation;
    int rows;  // of a block
};

// The same 32 columns of each row from `first` on. An address then costs one multiply-add.
struct PackedColumn {
    const u8 *nibbles, *pairs, *scales[2];
    u32 row_bytes, groups;

    INLINE PackedColumn(const Weight& w, u32 first, u32 column)
        : nibbles(w.nibbles(first) + column / 2), pairs(w.pairs(first) + column / 4),
          scales{w.group_scales + w.scale_index(first, column / 16), w.group_scales + w.scale_index(first, column / 16 + 1)},
          row_bytes(w.k / 4 * 3), groups(w.groups) {}

    INLINE Packed32 load(u32 row) const {
        return {__ldcs(reinterpret_cast<const uint4*>(nibbles + u64(row) * row_bytes)),
                __ldcs(reinterpret_cast<const uint2*>(pairs + u64(row) * row_bytes)),
                {__ldg(scales[0] + u64(row) * groups), __ldg(scales[1] + u64(row) * groups)}};
    }
};

INLINE int dot(uint4 a, uint4 b, int sum) {
    sum = __dp4a(int(a.y), int(b.y), __dp4a(int(a.x), int(b.x), sum));
    return __dp4a(int(a.w), int(b.w), __dp4a(int(a.z), int(b.z), sum));
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) gemv(const Arguments a) {
    __shared__ uint4 token[MOST_COLUMNS / 16];
    __shared__ int parts[MOST_COLUMNS / SPAN][MOST_ROWS];
    __shared__ u32 peaks[WARPS];
    const Weight& w = a.weight;
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    Run<16> runs[HELD];
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
        const int column = (i * WARPS + warp) * 512 + lane * 16;
        runs[i] = column < w.k ? load_run<16>(a.x + column) : Run<16>{};
    }

    // A team of warps takes a whole row. Warps that fill no team take none.
    const u32 first = blockIdx.x * a.rows, rows = min(a.rows, w.n - first);
    const u32 team = (u32(w.k) + SPAN - 1) / SPAN, teams = WARPS / team, own = warp % team * SPAN + 32 * lane;
    const PackedColumn source(w, first, min(own, w.k - 32));
    u32 row = warp < teams * team ? warp / team : rows;
    Packed32 ahead[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
        if (row + i * teams < rows) ahead[i] = source.load(row + i * teams);
    const float2 terms = a.output.column_terms(threadIdx.x < rows ? first + threadIdx.x : w.n);

    float held[HELD][16];
    u32 peak = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
        if ((i * WARPS + warp) * 512 >= w.k) break;
#pragma unroll
        for (int j = 0; j < 16; ++j) held[i][j] = runs[i][j];
        rotate(held[i], lane, a.rotation);
        peak = max(peak, peak_bits(held[i]));
    }
    peak = warp_max(peak);
    if (lane == 0) peaks[warp] = peak;
    __syncthreads();
    const auto [scale, factor, place] = Rounding(warp_max(peaks[lane % WARPS]), lane, a.rotation);
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
        const int column = (i * WARPS + warp) * 512 + place;
        if (column < w.k) store_int8(reinterpret_cast<u8*>(token), column, held[i], factor, false);
    }
    __syncthreads();
    const uint4 x[2] = {own < w.k ? token[own / 16] : uint4{}, own < w.k ? token[own / 16 + 1] : uint4{}};

    while (row < rows) {
#pragma unroll
        for (int i = 0; i < DEPTH; ++i, row += teams) {
            if (row >= rows) break;
            uint4 units[2];
            ahead[i].decode(units);
            if (row + DEPTH * teams < rows) ahead[i] = source.load(row + DEPTH * teams);
            const int sum = warp_sum(dot(units[1], x[1], dot(units[0], x[0], 0)));
            if (lane == 0) parts[warp % team][row] = sum;
        }
    }
    __syncthreads();
    if (threadIdx.x >= rows) return;
    int total = 0;
#pragma unroll 1
    for (int i = 0; i < team; ++i) total += parts[i][threadIdx.x];
    a.output.store(0, first + threadIdx.x, fmaf(float(total) * scale, terms.x, terms.y));
}
