// Both INT8 operands of the GEMM in one launch. Some blocks rotate and quantize the activations, which is
// mostly arithmetic, and those between them decode the weight, which is mostly traffic. Either job may be empty.
// A thread keeps HELD runs of 16 activations in registers, and reads the rest of a row twice. Or it decodes UNITS units.
#include "decode.cuh"
#include "rotate.cuh"

enum Activation { NONE, GELU_TANH, SWIGLU, RMS_NORM };

struct Arguments {
    Weight weight;
    u8* decoded;
    const Scalar* x;
    const Scalar* norm_weight;
    u8* values;
    float* scales;
    const Scalar* lead;  // columns that go before those of x, and are not activated
    Scalar* activated;   // where a low-rank branch wants the layer's input, or null
    int m, row_blocks;
    u32 mix;        // the share of the first blocks that take activations, of 2^31
    int team_log2;  // of the warps that share a row
    int rotation, float_scales;
    int interleave;  // for fused_wgmma: each 256 columns in the order of its fragments
    int activation;
    float eps;
    int x_stride, lead_columns;
};

template <int ACTIVATION>
INLINE void activate(const Arguments& a, const Scalar* row, int column, const Run<16>& x, float (&v)[16], float& squares) {
    Run<16> other = {};
    if (ACTIVATION == SWIGLU && column < a.weight.k) other = load_run<16>(row + (a.weight.k - a.lead_columns) + column);
    if (ACTIVATION == RMS_NORM && column < a.weight.k) other = load_run<16>(a.norm_weight + column);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        v[i] = x[i];
        // Both gates are a sigmoid: (1 + tanh(u)) / 2 = sigmoid(2u).
        if (ACTIVATION == GELU_TANH) v[i] = __fdividef(x[i], 1 + __expf(x[i] * (-1.5957691f - 0.07135482f * x[i] * x[i])));
        if (ACTIVATION == SWIGLU) v[i] = __fdividef(x[i], 1 + __expf(-x[i])) * other[i];
        if (ACTIVATION == RMS_NORM) v[i] = x[i] * other[i], squares += x[i] * x[i];
    }
}

template <int ACTIVATION>
INLINE void quantize_rows(const Arguments& a, int block, u32* peaks, float* sums) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), team = 1 << a.team_log2;
    const int row = (block * WARPS + warp) >> a.team_log2, k = row < a.m ? a.weight.k : 0;
    const int first = (warp & team - 1) * 512, stride = team * 512;
    constexpr bool GATED = ACTIVATION == GELU_TANH || ACTIVATION == SWIGLU;
    const int lead_columns = GATED ? a.lead_columns : 0;
    const Scalar *lead = a.lead + u64(row) * lead_columns, *x = a.x + u64(row) * a.x_stride - lead_columns;
    auto load = [&](int start) {
        const int column = start + lane * 16;
        return column < k ? load_run<16>((column < lead_columns ? lead : x) + column) : Run<16>{};
    };

    Run<16> loaded[HELD];
    float held[HELD][16], spilled[16], squares = 0;
    u32 peak = 0;
    auto transform = [&](int start, const Run<16>& run, float (&v)[16], bool again = false) {
        const int column = start + lane * 16;
        if (column < lead_columns) activate<NONE>(a, x, column, run, v, squares);
        else activate<ACTIVATION>(a, x, column, run, v, squares);
        if (GATED && !again && a.activated && column < k) store_run(a.activated + u64(row) * k + column, v);
        rotate(v, lane, a.rotation);
        peak = max(peak, peak_bits(v));
    };
    for (int start = first + HELD * stride; start < k; start += stride) transform(start, load(start), spilled);
#pragma unroll
    for (int i = 0; i < HELD; ++i) loaded[i] = load(first + i * stride);
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride < k) transform(first + i * stride, loaded[i], held[i]);

    peak = warp_max(peak);
    if (ACTIVATION == RMS_NORM) squares = warp_sum(squares);
    if (lane == 0) peaks[warp] = peak, sums[warp] = squares;
    __syncthreads();
    float row_squares = 0;
    for (int i = 0; i < team; ++i) peak = max(peak, peaks[warp ^ i]), row_squares += sums[warp ^ i];

    const auto [scale, factor, place] = Rounding(peak, lane, a.rotation);
    if (k && first == 0 && lane == 0) a.scales[row] = ACTIVATION == RMS_NORM ? scale * rsqrtf(row_squares / k + a.eps) : scale;
    u8* values = a.values + u64(row) * k;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride + place < k) store_int8(values, first + i * stride + place, held[i], factor, a.interleave);
    for (int start = first + HELD * stride; start < k; start += stride) {
        transform(start, load(start), spilled, true);
        if (start + place < k) store_int8(values, start + place, spilled, factor, a.interleave);
    }
}

// A warp decodes up to 32 * UNITS units of one row.
template <typename Stored, typename Held>
INLINE void decode_rows(const Arguments& a, int block) {
    const Weight& w = a.weight;
    const u32 units = w.k / 16, pieces = (units + 32 * UNITS - 1) / (32 * UNITS);
    const u32 piece = block * WARPS + threadIdx.x / 32;
    const int row = piece / pieces, first = piece % pieces * 32 * UNITS + threadIdx.x % 32;
    if (row >= w.n) return;
    uint2 nibbles[UNITS];
    u32 pairs[UNITS];
    Held scales[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        const int unit = min(first + 32 * i, units - 1);
        nibbles[i] = __ldcs(reinterpret_cast<const uint2*>(w.nibbles(row)) + unit);
        pairs[i] = __ldcs(reinterpret_cast<const u32*>(w.pairs(row)) + unit);
        scales[i] = __ldg(reinterpret_cast<const Stored*>(w.group_scales) + w.scale_index(row, unit));
    }
    uint4* decoded = reinterpret_cast<uint4*>(a.decoded + u64(row) * w.k) + first;
#pragma unroll
    for (int i = 0; i < UNITS; ++i)
        if (first + 32 * i < units) decoded[32 * i] = decode_unit(nibbles[i], pairs[i], scales[i]);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) prepare(const Arguments a) {
    __shared__ u32 peaks[WARPS];
    __shared__ float sums[WARPS];
    let_next_kernel_start();
    auto row_blocks_before = [&](int block) { return min(__umulhi(2 * block, a.mix), a.row_blocks); };
    const int block = row_blocks_before(blockIdx.x);
    if (block == row_blocks_before(blockIdx.x + 1)) {
        if (a.float_scales) decode_rows<float, float>(a, blockIdx.x - block);
        else decode_rows<u8, u32>(a, blockIdx.x - block);
    } else if (a.activation == NONE) quantize_rows<NONE>(a, block, peaks, sums);
    else if (a.activation == GELU_TANH) quantize_rows<GELU_TANH>(a, block, peaks, sums);
    else if (a.activation == SWIGLU) quantize_rows<SWIGLU>(a, block, peaks, sums);
    else quantize_rows<RMS_NORM>(a, block, peaks, sums);
}
