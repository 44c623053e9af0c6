// What lies between a q, k and v layer and attention: QK norm, RoPE, and the move into joined tokens.
//
// Tile:     A block takes one token. A thread takes 8 columns at a time, and 4 to 32 neighbouring lanes a head.
// Pipeline: Where the norm spans all heads, a first pass sums the row's squares. Then q, k and v are loaded together,
//           and q and k are normed, rotated and stored.
// Why:      All of it is traffic. Apart, each step reads and writes q and k again, and the table of rotations, which
//           has twice as many entries as a head, is read once for q and once for k.
#include "arguments.cuh"
#include "block_sum.cuh"

using Arguments = QkRopeArguments;

static_assert(LAUNCH_THREADS == THREADS && THREADS % 32 == 0, "whole warps, each of which covers whole heads of up to 256 columns");
static_assert(1024 % THREADS == 0, "the launch bounds ask for 1024 threads on an SM");
static_assert(alignof(Run<8>) == 16, "rows and norm weights are aligned to 16 bytes");

// A thread's 8 results are own[i] * x[i] + partner[i] * (the other column of its pair).
struct Rotation {
    float own[8], partner[8];

    static INLINE float4 matrix(const Arguments& a, u64 index) {
        if (a.float_table) return __ldg(reinterpret_cast<const float4*>(a.table) + index);
        const Run<4> run = load_run<4>(reinterpret_cast<const Scalar*>(a.table) + 4 * index);
        return make_float4(run[0], run[1], run[2], run[3]);
    }

    // `first` is the index of the head's first matrix, and `column` lies within the head.
    INLINE void load(const Arguments& a, u64 first, u32 column) {
        const u32 half = a.rotated_columns / 2;
        if (column >= a.rotated_columns) {
#pragma unroll
            for (int i = 0; i < 8; ++i) own[i] = 1, partner[i] = 0;
        } else if (a.split) {
            const bool upper = column >= half;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float4 m = matrix(a, first + column - upper * half + i);
                own[i] = upper ? m.w : m.x, partner[i] = upper ? m.z : m.y;
            }
        } else {
#pragma unroll
            for (int i = 0; i < 8; i += 2) {
                const float4 m = matrix(a, first + (column + i) / 2);
                own[i] = m.x, partner[i] = m.y, partner[i + 1] = m.z, own[i + 1] = m.w;
            }
        }
    }
};

INLINE Run<8> load(const Heads& heads, u32 column) {
    if (column >= heads.width) return {};
    return load_run<8>(heads.source + blockIdx.y * heads.source_batch_stride + u64(blockIdx.x) * heads.source_stride + column);
}

INLINE void store(const Heads& heads, u32 column, const Run<8>& run) {
    Scalar* row = heads.target + blockIdx.y * heads.target_batch_stride + u64(blockIdx.x) * heads.target_stride;
    if (column < heads.width) *reinterpret_cast<Run<8>*>(row + column) = run;
}

// Every lane of a warp calls this. `row_squares` counts only where the norm spans all heads.
INLINE void norm_and_rotate(const Arguments& a, const Heads& heads, u32 column, Run<8> run, float row_squares, const Rotation& rotation) {
    const u32 within = column & a.head_width - 1;
    float mean_square = __fdividef(row_squares, heads.width);
    if (!a.norm_whole_rows) {
        float squares = sum_of_squares(run);
        for (u32 distance = a.head_width / 16; distance; distance /= 2) squares += __shfl_xor_sync(WARP, squares, distance);
        mean_square = __fdividef(squares, a.head_width);
    }
    const float scale = rsqrtf(mean_square + heads.eps);
    const Run<8> weight = column < heads.width ? load_run<8>(heads.norm_weight + (a.norm_whole_rows ? column : within)) : Run<8>{};

    float x[8], other[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = run[i] * scale * weight[i];
    const int reach = a.rotated_columns / 16, lanes_away = within >= a.rotated_columns ? 0 : within < 8 * reach ? reach : -reach;
#pragma unroll
    for (int i = 0; i < 8; ++i) other[i] = a.split ? __shfl_sync(WARP, x[i], threadIdx.x + lanes_away) : x[i ^ 1];
    auto rotated = [&](int i) { return fmaf(rotation.own[i], x[i], rotation.partner[i] * other[i]); };
#pragma unroll
    for (int i = 0; i < 8; i += 2) run.set(i, rotated(i), rotated(i + 1));
    store(heads, column, run);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) qk_rope(const __grid_constant__ Arguments a) {
    const u32 width = a.q.width, own = threadIdx.x * 8;  // k and v are no wider than q
    float q_squares = 0, k_squares = 0;
    griddep_wait();
    if (a.norm_whole_rows) {
#pragma unroll 2
        for (u32 column = own; column < width; column += THREADS * 8)
            q_squares += sum_of_squares(load(a.q, column)), k_squares += sum_of_squares(load(a.k, column));
        q_squares = block_sum<0>(q_squares), k_squares = block_sum<1>(k_squares);
    }

    const u64 token_matrices = blockIdx.y * a.table_batch_stride + u64(blockIdx.x) * a.table_stride;
    Rotation rotation;
#pragma unroll 1
    for (u32 start = 0; start + own / 256 * 256 < width; start += THREADS * 8) {
        const u32 column = start + own, head = min(column, width - 1) / a.head_width;
        const Run<8> q = load(a.q, column), k = load(a.k, column), v = load(a.v, column);
        // A thread stays on the same columns of each head, so a table that the heads share is read once.
        if (start == 0 || a.table_head_stride)
            rotation.load(a, token_matrices + u64(head) * a.table_head_stride, column & a.head_width - 1);
        store(a.v, column, v);
        norm_and_rotate(a, a.q, column, q, q_squares, rotation);
        if (a.k.width) norm_and_rotate(a, a.k, column, k, k_squares, rotation);
    }
}
