// The epilogue that the GEMMs share: scales, bias, gate, residual and the store.
#pragma once
#include "row_vectors.cuh"

INLINE float row_scale(const Output& o, int row) { return row < o.m ? o.row_scales[row] : 0.f; }

// The scale and the bias of a column.
INLINE float2 column_terms(const Output& o, int column) {
    if (column >= o.n) return make_float2(0.f, 0.f);
    int which = 0;
#pragma unroll
    for (int i = 1; i < MAX_JOINED; ++i) which = o.layers[i].first && column >= o.layers[i].first ? i : which;
    const Columns& layer = o.layers[which];
    column -= layer.first;
    return make_float2(layer.scales[column], layer.bias ? widen(layer.bias[column]) : 0.f);
}

INLINE void store(const Output& o, int row, int column, float value) {
    if (row >= o.m || column >= o.n) return;
    const u64 at = u64(row) * o.stride + column;
    if (o.gate.data) value *= widen(vector_of(o.gate, row)[column]);
    o.out[at] = narrow(o.residual ? value + widen(o.residual[at]) : value);
}

// Whether rows can be moved 8 columns at a time.
INLINE bool is_aligned(const Output& o) { return (o.stride | o.n) % 8 == 0 && u64(o.out) % 16 == 0; }

// What 8 columns of a row are added to, and their gate.
struct Residual {
    Run<8> values, gate;

    INLINE Run<8> added(const Output& o, const Run<8>& run) const {
        return o.gate.data ? multiply_add(run, gate, values) : o.residual ? add(run, values) : run;
    }
};

// A store cannot be moved past a load that it may overlap, so callers load these well ahead.
INLINE Residual load_residual(const Output& o, int row, int column) {
    if (!o.residual || row >= o.m || column >= o.n || !is_aligned(o)) return {};
    return {load_run<8>(o.residual + u64(row) * o.stride + column),
            o.gate.data ? load_run<8>(vector_of(o.gate, row) + column) : Run<8>{}};
}

// THREADS threads ask for the residual of a tile of 128 rows, so that the epilogue does not wait for DRAM.
template <int THREADS, int WIDTH>
INLINE void prefetch_residual(const Output& o, int thread, int top, int left) {
    constexpr int LINE = 128 / sizeof(Scalar), LINES = (WIDTH + LINE - 1) / LINE;
    if (!o.residual) return;
#pragma unroll 1
    for (int i = thread; i < 128 * LINES; i += THREADS) {
        const int row = top + i / LINES, column = left + i % LINES * LINE;
        if (row < o.m && column < o.n) prefetch_l2(o.residual + u64(row) * o.stride + column);
    }
}

// 8 columns from a multiple of 8, with their `load_residual`.
INLINE void store(const Output& o, int row, int column, Run<8> run, const Residual& residual) {
    if (row >= o.m || column >= o.n) return;
    if (!is_aligned(o)) {
#pragma unroll 1
        for (int i = 0; i < 8; ++i) {
            float value = 0;
#pragma unroll
            for (int j = 0; j < 8; ++j) value = j == i ? run[j] : value;  // an index would put the run in memory
            store(o, row, column + i, value);
        }
        return;
    }
    *reinterpret_cast<Run<8>*>(o.out + u64(row) * o.stride + column) = residual.added(o, run);
}

// Tensor cores leave each thread two neighbouring columns in every 8. A Strip is four such pairs:
// the share of 32 columns of one row that falls to one thread of a quad.
struct Strip {
    Run<8> pairs;

    INLINE void set(int i, float low, float high) { pairs.set(2 * i, low, high); }

    static INLINE Residual residual(const Output& o, int row, int left) {
        return load_residual(o, row, left + threadIdx.x % 4 * 8);
    }

    // The quad transposes its pairs, so that each thread writes 8 columns and the quad whole sectors.
    INLINE Run<8> transposed() const {
        constexpr int WORDS = sizeof(Scalar) / 2;  // in a pair
        Run<8> run = pairs;
        auto trade = [&](int bit, int pair) {
#pragma unroll
            for (int i = 0; i < WORDS; ++i) {
                u32 &low = run.words[pair * WORDS + i], &high = run.words[(pair + bit) * WORDS + i];
                const bool upper = threadIdx.x & bit;
                const u32 received = __shfl_xor_sync(WARP, upper ? low : high, bit);
                low = upper ? received : low, high = upper ? high : received;
            }
        };
        trade(1, 0), trade(1, 2), trade(2, 0), trade(2, 1);
        return run;
    }

    INLINE void store(const Output& o, int row, int left, const Residual& residual) const {
        ::store(o, row, left + threadIdx.x % 4 * 8, transposed(), residual);
    }
};

// Where a thread's strips of one row go, in an output that `is_aligned`. It is worked out once, for all of them.
struct RowPlace {
    u64 start = 0;    // of its first run, in the output
    int columns = 0;  // from that run on. 0 where there is nothing to write
    u32 gate = 0;     // the place of that run's gate

    INLINE void set(const Output& o, int row, int left) {
        const int column = left + threadIdx.x % 4 * 8;
        start = u64(row) * o.stride + column, columns = row < o.m ? o.n - column : 0;
        if (o.gate.data && row < o.m) gate = vector_of(o.gate, row) - o.gate.data + column;
    }

    INLINE void load(const Output& o, int strip, Residual& residual) const {
        if (!o.residual || 32 * strip >= columns) return;
        residual.values = load_run<8>(o.residual + start + 32 * strip);
        if (o.gate.data) residual.gate = load_run<8>(o.gate.data + gate + 32 * strip);
    }

    INLINE void write(const Output& o, int strip, const Run<8>& run) const {
        if (32 * strip < columns) *reinterpret_cast<Run<8>*>(o.out + start + 32 * strip) = run;
    }
};

// Tiles are taken down bands of HEIGHT, so that those in flight share their operands in L2.
template <int HEIGHT>
INLINE int2 tile_place(u32 tile, u32 tile_rows, u32 tile_columns) {
    const u32 top = tile / (HEIGHT * tile_columns) * HEIGHT, within = tile - top * tile_columns;
    const u32 height = min(tile_rows - top, u32(HEIGHT));
    return make_int2(within / height, top + within % height);
}
