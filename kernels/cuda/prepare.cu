// Both INT8 operands of the GEMM in one launch. Either job may be empty.
//
// Tile:     A team of 1 to WARPS warps takes a row of activations, and a thread holds HELD runs of 16 columns.
//           The rest of a longer row is read again. In a decoding block, a thread takes UNITS units of one weight row.
// Pipeline: Load; norm and modulation, or an activation; rotate; find the row's peak; round and store.
// Why:      Rotating is mostly arithmetic and decoding mostly traffic, so their blocks are mixed on each SM.
//           A row's scale needs its peak, so the row waits in registers and crosses DRAM only once. Norms need
//           more registers, and are a build of their own (NORMS).
#include "decode.cuh"
#include "rotate.cuh"
#include "row_vectors.cuh"

using Arguments = PrepareArguments;

// One row of the layer's input.
template <int ACTIVATION>
struct Row {
    static constexpr bool HAS_LEAD = ACTIVATION == GELU_TANH || ACTIVATION == SWIGLU;
    static constexpr bool IS_NORMED = ACTIVATION == LAYER_NORM;  // an RMSNorm is one whose mean is taken for 0

    const Arguments& a;
    int k, lead_columns;
    const Scalar *lead, *x, *scale, *shift;
    float mean = 0, inverse_deviation = 0;

    INLINE Row(const Arguments& a, int row)
        : a(a), k(row < a.m ? a.weight.k : 0), lead_columns(HAS_LEAD ? a.lead_columns : 0),
          lead(a.lead + u64(row) * lead_columns), x(a.x + u64(row) * a.x_stride - lead_columns),
          scale(IS_NORMED && k ? vector_of(a.scale, row) : nullptr), shift(IS_NORMED && k ? vector_of(a.shift, row) : nullptr) {}

    INLINE Run<16> load(int column) const {
        return column < k ? load_run<16>((column < lead_columns ? lead : x) + column) : Run<16>{};
    }

    INLINE void activate(int column, const Run<16>& run, float (&v)[16]) const {
#pragma unroll
        for (int i = 0; i < 16; ++i) v[i] = run[i];
        if (column < lead_columns || column >= k) return;

        auto each = [&](auto step) {
#pragma unroll
            for (int i = 0; i < 16; ++i) v[i] = step(v[i]);
        };
        auto with = [&](const Scalar* vector, auto step) {
            const Run<16> other = load_run<16>(vector + column);
#pragma unroll
            for (int i = 0; i < 16; ++i) v[i] = step(v[i], other[i]);
        };
        const Scalar* second_half = x + (k - lead_columns);
        // GELU's gate is a sigmoid too: (1 + tanh(u)) / 2 = sigmoid(2u).
        if (ACTIVATION == GELU_TANH)
            each([](float u) { return __fdividef(u, 1 + __expf(u * (-1.5957691f - 0.07135482f * u * u))); });
        if (ACTIVATION == SILU) each([](float u) { return silu(u); });
        if (ACTIVATION == SWIGLU) with(second_half, [](float gate, float u) { return silu(gate) * u; });
        if (ACTIVATION == GEGLU)
            with(second_half, [](float u, float gate) { return u * gate * fmaf(erff(gate * 0.70710678f), 0.5f, 0.5f); });
        if (IS_NORMED) {
            each([&](float u) { return (u - mean) * inverse_deviation; });
            if (a.norm_weight) with(a.norm_weight, [](float u, float weight) { return u * weight; });
            if (a.norm_bias) with(a.norm_bias, [](float u, float bias) { return u + bias; });
            if (scale) with(scale, [](float u, float factor) { return fmaf(u, factor, u); });
            if (shift) with(shift, [](float u, float offset) { return u + offset; });
        }
    }
};

template <int ACTIVATION>
INLINE void quantize_rows(const Arguments& a, int block, u32* peaks, float2* moments) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), team = 1 << a.team_log2;
    const int index = (block * WARPS + warp) >> a.team_log2, first = (warp & team - 1) * 512, stride = team * 512;
    Row<ACTIVATION> row(a, index);
    const int k = row.k, own = lane * 16;

    Run<16> loaded[HELD];
    auto load_held = [&] {
#pragma unroll
        for (int i = 0; i < HELD; ++i) loaded[i] = row.load(first + i * stride + own);
    };
    if (row.IS_NORMED) {
        load_held();
        float sum = 0, squares = 0;
        auto add = [&](const Run<16>& run) {
#pragma unroll
            for (int i = 0; i < 16; ++i) sum += run[i], squares = fmaf(run[i], run[i], squares);
        };
#pragma unroll
        for (int i = 0; i < HELD; ++i) add(loaded[i]);
        for (int start = first + HELD * stride; start < k; start += stride) add(row.load(start + own));
        sum = warp_sum(sum), squares = warp_sum(squares);
        if (lane == 0) moments[warp] = make_float2(sum, squares);
        __syncthreads();
        sum = squares = 0;
        for (int i = warp & -team; i < (warp & -team) + team; ++i) sum += moments[i].x, squares += moments[i].y;
        const float share = __fdividef(1.f, a.weight.k);
        row.mean = a.activation == LAYER_NORM ? sum * share : 0;
        row.inverse_deviation = rsqrtf(fmaxf(fmaf(-row.mean, row.mean, squares * share), 0) + a.eps);
    }

    float held[HELD][16], spilled[16];
    u32 peak = 0;
    auto transform = [&](int start, const Run<16>& run, float (&v)[16]) {
        row.activate(start + own, run, v);
        rotate(v, lane, a.rotation);
        peak = max(peak, peak_bits(v));
    };
    for (int start = first + HELD * stride; start < k; start += stride) transform(start, row.load(start + own), spilled);
    if (!row.IS_NORMED) load_held();
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride < k) transform(first + i * stride, loaded[i], held[i]);

    peak = warp_max(peak);
    if (lane == 0) peaks[warp] = peak;
    __syncthreads();
    for (int i = 0; i < team; ++i) peak = max(peak, peaks[warp ^ i]);

    const auto [scale, factor, place] = Rounding(peak, lane, a.rotation);
    if (k && first == 0 && lane == 0) a.row_scales[index] = scale;
    u8* values = a.values + u64(index) * k;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride + place < k) store_int8(values, first + i * stride + place, held[i], factor, a.interleave);
    for (int start = first + HELD * stride; start < k; start += stride) {
        transform(start, row.load(start + own), spilled);
        if (start + place < k) store_int8(values, start + place, spilled, factor, a.interleave);
    }
}

// A warp decodes up to 32 * UNITS units of one row.
template <int WIDTH, typename Stored, typename Held>
INLINE void decode_rows(const Arguments& a, int block) {
    const Weight& w = a.weight;
    const u32 units = w.k / 16, pieces = (units + 32 * UNITS - 1) / (32 * UNITS);
    const u32 piece = block * WARPS + threadIdx.x / 32;
    const int row = min(piece / pieces, w.n - 1), first = piece % pieces * 32 * UNITS + threadIdx.x % 32;
    uint2 nibbles[UNITS];
    u32 pairs[UNITS];
    Held scales[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        const int unit = min(first + 32 * i, units - 1);
        nibbles[i] = __ldcs(reinterpret_cast<const uint2*>(codes_of<WIDTH>(w, row)) + unit);
        if (WIDTH == 6) pairs[i] = __ldcs(reinterpret_cast<const u32*>(codes_of<WIDTH>(w, row) + w.k / 2) + unit);
        scales[i] = __ldg(reinterpret_cast<const Stored*>(w.group_scales) + scale_index(w, row, unit));
    }
    constexpr bool HAS_TABLE = WIDTH == 4 && sizeof(Stored) == 1;
    const uint4* table = HAS_TABLE ? level_table(w) : nullptr;  // built while the loads are in flight
    if (piece / pieces >= w.n) return;

    uint4* decoded = reinterpret_cast<uint4*>(a.decoded + u64(row) * w.k) + first;
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        if (first + 32 * i >= units) continue;
        if constexpr (WIDTH == 6) decoded[32 * i] = decode_unit(nibbles[i], pairs[i], scales[i]);
        else if constexpr (HAS_TABLE) decoded[32 * i] = look_up(nibbles[i], table[scales[i]]);
        else decoded[32 * i] = look_up(nibbles[i], codebook_levels(w, scales[i]));
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) prepare(const __grid_constant__ Arguments a) {
    __shared__ u32 peaks[WARPS];
    __shared__ float2 moments[WARPS];
    launch_dependents();
    auto row_blocks_before = [&](int block) { return min(__umulhi(2 * block, a.row_share), a.row_blocks); };
    const int block = row_blocks_before(blockIdx.x);
    if (block == row_blocks_before(blockIdx.x + 1)) {
        const int own = blockIdx.x - block;
        if (a.weight.float_scales) a.weight.bits == 6 ? decode_rows<6, float, float>(a, own) : decode_rows<4, float, float>(a, own);
        else a.weight.bits == 6 ? decode_rows<6, u8, u32>(a, own) : decode_rows<4, u8, u32>(a, own);
    } else if (NORMS) quantize_rows<LAYER_NORM>(a, block, peaks, moments);
    else if (a.activation == NONE) quantize_rows<NONE>(a, block, peaks, moments);
    else if (a.activation == GELU_TANH) quantize_rows<GELU_TANH>(a, block, peaks, moments);
    else if (a.activation == SWIGLU) quantize_rows<SWIGLU>(a, block, peaks, moments);
    else if (a.activation == GEGLU) quantize_rows<GEGLU>(a, block, peaks, moments);
    else quantize_rows<SILU>(a, block, peaks, moments);
}
