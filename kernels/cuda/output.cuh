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
};

// Tensor cores leave each thread two neighbouring columns in every 8. A Strip is four such pairs:
// the share of 32 columns of one row that falls to one thread of a quad.
#if DTYPE == 2
struct Strip {
    float2 pairs[4];

    INLINE void set(int i, float low, float high) { pairs[i] = make_float2(low, high); }

    INLINE void store(const Output& o, int row, int left) const {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int column = left + 8 * i + threadIdx.x % 4 * 2;
            if (o.residual || o.stride % 2) o.store(row, column, pairs[i].x), o.store(row, column + 1, pairs[i].y);
            else if (row < o.m && column < o.n) *reinterpret_cast<float2*>(o.out + u64(row) * o.stride + column) = pairs[i];
        }
    }
};
#else
struct Strip {
    u32 pairs[4];

    INLINE void set(int i, float low, float high) { pairs[i] = narrow_pair(low, high); }

    // The quad transposes its pairs, so that each thread writes 16 bytes and the quad whole sectors.
    INLINE void store(const Output& o, int row, int left) const {
        Run<8> run = {{pairs[0], pairs[1], pairs[2], pairs[3]}};
        auto trade = [&](int bit, u32& low, u32& high) {
            const bool upper = threadIdx.x & bit;
            const u32 received = __shfl_xor_sync(WARP, upper ? low : high, bit);
            low = upper ? received : low, high = upper ? high : received;
        };
        trade(1, run.words[0], run.words[1]), trade(1, run.words[2], run.words[3]);
        trade(2, run.words[0], run.words[2]), trade(2, run.words[1], run.words[3]);
        const int column = left + threadIdx.x % 4 * 8;
        if (row >= o.m || column >= o.n) return;
        if (o.stride % 8) {
#pragma unroll 1
            for (int i = 0; i < 8; ++i) {
                const u32 word = i < 2 ? run.words[0] : i < 4 ? run.words[1] : i < 6 ? run.words[2] : run.words[3];
                o.store(row, column + i, widen(Scalar(word >> i % 2 * 16)));
            }
            return;
        }
        const u64 at = u64(row) * o.stride + column;
        if (o.residual) {
            const Run<8> base = load_run<8>(o.residual + at), scale = load_run<8>(o.residual_scale + column);
#pragma unroll
            for (int i = 0; i < 8; i += 2)
                run.words[i / 2] = narrow_pair(fmaf(scale[i], run[i], base[i]), fmaf(scale[i + 1], run[i + 1], base[i + 1]));
        }
        *reinterpret_cast<uint4*>(o.out + at) = make_uint4(run.words[0], run.words[1], run.words[2], run.words[3]);
    }
};
#endif

// Tiles are taken down bands of HEIGHT, so that those in flight share their operands in L2.
template <int HEIGHT>
INLINE int2 tile_place(u32 tile, u32 tile_rows, u32 tile_columns) {
    const u32 top = tile / (HEIGHT * tile_columns) * HEIGHT, within = tile - top * tile_columns;
    const u32 height = min(tile_rows - top, u32(HEIGHT));
    return make_int2(within / height, top + within % height);
}
