// The epilogue that the GEMMs share: scales, bias, residual and the store.
#pragma once
#include "scalar.cuh"

struct Output {
    Scalar* out;
    const Scalar* residual;  // laid out like `out`, or null
    const Scalar* residual_scale;
    const Scalar* bias;  // or null
    const float* row_scales;
    const float* column_scales;
    int m, n, stride, k;

    INLINE float row_scale(int row) const { return row < m ? row_scales[row] : 0.f; }

    // The scale and the bias of a column.
    INLINE float2 column_terms(int column) const {
        if (column >= n) return make_float2(0.f, 0.f);
        return make_float2(column_scales[column], bias ? widen(bias[column]) : 0.f);
    }

    INLINE void store(int row, int column, float value) const {
        if (row >= m || column >= n) return;
        const u64 at = u64(row) * stride + column;
        out[at] = narrow(residual ? fmaf(widen(residual_scale[column]), value, widen(residual[at])) : value);
    }

    // 8 columns from a multiple of 8.
    INLINE void store(int row, int column, Run<8> run) const {
        if (row >= m || column >= n) return;
        if (stride % 8) {
#pragma unroll 1
            for (int i = 0; i < 8; ++i) {
                float value = 0;
#pragma unroll
                for (int j = 0; j < 8; ++j) value = j == i ? run[j] : value;  // an index would put the run in memory
                store(row, column + i, value);
            }
            return;
        }
        const u64 at = u64(row) * stride + column;
        if (residual) {
            const Run<8> base = load_run<8>(residual + at), scale = load_run<8>(residual_scale + column);
#pragma unroll
            for (int i = 0; i < 8; i += 2)
                run.set(i, fmaf(scale[i], run[i], base[i]), fmaf(scale[i + 1], run[i + 1], base[i + 1]));
        }
        *reinterpret_cast<Run<8>*>(out + at) = run;
    }
};

// Tensor cores leave each thread two neighbouring columns in every 8. A Strip is four such pairs:
// the share of 32 columns of one row that falls to one thread of a quad.
struct Strip {
    Run<8> pairs;

    INLINE void set(int i, float low, float high) { pairs.set(2 * i, low, high); }

    // The quad transposes its pairs, so that each thread writes 8 columns and the quad whole sectors.
    INLINE void store(const Output& o, int row, int left) const {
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
        o.store(row, left + threadIdx.x % 4 * 8, run);
    }
};

// Tiles are taken down bands of HEIGHT, so that those in flight share their operands in L2.
template <int HEIGHT>
INLINE int2 tile_place(u32 tile, u32 tile_rows, u32 tile_columns) {
    const u32 top = tile / (HEIGHT * tile_columns) * HEIGHT, within = tile - top * tile_columns;
    const u32 height = min(tile_rows - top, u32(HEIGHT));
    return make_int2(within / height, top + within % height);
}
