// Both INT8 operands of the GEMM in one launch. The first blocks rotate and quantize the
// activations, and the rest decode the weight. Either half may be empty.
#include "decode.cuh"

constexpr int WARPS = 8;
constexpr int HELD = 4;   // runs of 16 columns that a thread keeps in registers; the rest of a row is read twice
constexpr int UNITS = 8;  // units that a decoding thread has in flight

enum Activation { NONE, GELU_TANH, SWIGLU, RMS_NORM };

struct Arguments {
    Weight weight;
    u8* decoded;
    const Scalar* x;
    const Scalar* norm_weight;
    u8* values;
    float* scales;
    int m, row_blocks;
    int team_log2;  // of the warps that share a row
    int rotation, float_scales;
    int interleave;  // for fused_wgmma: each 256 columns in the order of its fragments
    int activation;
    float eps;
};

template <int ACTIVATION>
INLINE void activate(const Arguments& a, const Scalar* row, int column, const Run<16>& x, float (&v)[16], float& squares) {
    Run<16> other = {};
    if (ACTIVATION == SWIGLU && column < a.weight.k) other = load_run<16>(row + a.weight.k + column);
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

// -1 where the two bits of the lane's base-4 digit at `shift` differ.
INLINE float digit_sign(int lane, int shift) { return (lane >> shift ^ lane >> shift + 1) & 1 ? -1.f : 1.f; }

// The Hadamard matrix is one 4 x 4 step for each base-4 digit of the column: two within a thread, the rest
// across lanes. A step across lanes leaves digits 1 and 2 swapped and negated, which the store undoes for free.
INLINE void rotate(float (&v)[16], int lane, int rotation) {
#pragma unroll
    for (int step = 1; step <= 4; step *= 4)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            float* q = v + j * (4 / step);
            const float s01 = q[0] + q[step], d01 = q[0] - q[step];
            const float s23 = q[2 * step] + q[3 * step], d23 = q[2 * step] - q[3 * step];
            q[0] = s01 + d23, q[step] = s01 - d23, q[2 * step] = s23 + d01, q[3 * step] = s23 - d01;
        }
#pragma unroll
    for (int shift = 0; shift <= 2; shift += 2) {
        if (shift == 2 && rotation == 64) break;
        const float sign = digit_sign(lane, shift);
#pragma unroll
        for (int i = 0; i < 16; ++i) v[i] = fmaf(__shfl_xor_sync(WARP, v[i], 1 << shift), sign, v[i]);
#pragma unroll
        for (int i = 0; i < 16; ++i) v[i] = fmaf(__shfl_xor_sync(WARP, v[i], 2 << shift), sign, v[i]);
    }
}

// As bits, so that a NaN wins. The rotation has spread any NaN to v[0].
INLINE u32 peak_bits(const float (&v)[16]) {
    float peak = 0;
#pragma unroll
    for (int i = 1; i < 16; ++i) peak = fmaxf(peak, fabsf(v[i]));
    return max(__float_as_uint(peak), __float_as_uint(v[0]) & 0x7fffffff);
}

INLINE void store_int8(u8* row, int column, const float (&v)[16], float factor, bool interleave) {
    auto byte = [&](int i) { return __float_as_uint(fmaf(v[i], factor, 12582912.f)); };  // rounds into the low bits
    auto word = [&](int i) {
        return __byte_perm(__byte_perm(byte(i), byte(i + 1), 0x40), __byte_perm(byte(i + 2), byte(i + 3), 0x40), 0x5410);
    };
    const uint4 words = make_uint4(word(0), word(4), word(8), word(12));
    if (interleave) {  // word i of the 64 columns of thread t goes to word 4 * i + t
        u32* target = reinterpret_cast<u32*>(row + (column & ~255)) + (column & 48) + column / 64 % 4;
        target[0] = words.x, target[4] = words.y, target[8] = words.z, target[12] = words.w;
    } else {
        *reinterpret_cast<uint4*>(row + column) = words;
    }
}

template <int ACTIVATION>
INLINE void quantize_rows(const Arguments& a, u32* peaks, float* sums) {
    const int lane = threadIdx.x % 32, warp = __shfl_sync(WARP, threadIdx.x / 32, 0), team = 1 << a.team_log2;
    const int row = (blockIdx.x * WARPS + warp) >> a.team_log2, k = row < a.m ? a.weight.k : 0;
    const int first = (warp & team - 1) * 512, stride = team * 512;
    const Scalar* x = a.x + u64(row) * (ACTIVATION == SWIGLU ? 2 * k : k);
    auto load = [&](int start) { return start + lane * 16 < k ? load_run<16>(x + start + lane * 16) : Run<16>{}; };

    Run<16> loaded[HELD];
    float held[HELD][16], spilled[16], squares = 0;
    u32 peak = 0;
    auto transform = [&](int start, const Run<16>& run, float (&v)[16]) {
        activate<ACTIVATION>(a, x, start + lane * 16, run, v, squares);
        rotate(v, lane, a.rotation);
        peak = max(peak, peak_bits(v));
    };
    for (int start = first + HELD * stride; start < k; start += stride) transform(start, load(start), spilled);
#pragma unroll
    for (int i = 0; i < HELD; ++i) loaded[i] = load(first + i * stride);
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride < k) transform(first + i * stride, loaded[i], held[i]);

#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
        peak = max(peak, __shfl_xor_sync(WARP, peak, distance));
        if (ACTIVATION == RMS_NORM) squares += __shfl_xor_sync(WARP, squares, distance);
    }
    if (lane == 0) peaks[warp] = peak, sums[warp] = squares;
    __syncthreads();
    float row_squares = 0;
    for (int i = 0; i < team; ++i) peak = max(peak, peaks[warp ^ i]), row_squares += sums[warp ^ i];

    const float top = __uint_as_float(max(peak, __float_as_uint(1e-27f)));
    if (k && first == 0 && lane == 0) {
        const float norm = ACTIVATION == RMS_NORM ? rsqrtf(row_squares / k + a.eps) : 1.f;
        a.scales[row] = top * norm * (a.rotation == 64 ? 1.f / (127 * 8) : 1.f / (127 * 16));
    }
    const float factor = __fdividef(127.f, top) * digit_sign(lane, 0) * (a.rotation == 64 ? 1.f : digit_sign(lane, 2));
    const int low_bits = a.rotation == 64 ? 1 : 5;
    const int place = 16 * ((lane & ~(3 * low_bits)) | (lane & low_bits) << 1 | (lane >> 1 & low_bits));
    u8* values = a.values + u64(row) * k;
#pragma unroll
    for (int i = 0; i < HELD; ++i)
        if (first + i * stride + place < k) store_int8(values, first + i * stride + place, held[i], factor, a.interleave);
    for (int start = first + HELD * stride; start < k; start += stride) {
        transform(start, load(start), spilled);
        if (start + place < k) store_int8(values, start + place, spilled, factor, a.interleave);
    }
}

// A warp decodes up to 32 * UNITS units of one row.
template <typename Stored, typename Held>
INLINE void decode_rows(const Arguments& a) {
    const Weight& w = a.weight;
    const u32 units = w.k / 16, pieces = (units + 32 * UNITS - 1) / (32 * UNITS);
    const u32 piece = (blockIdx.x - a.row_blocks) * WARPS + threadIdx.x / 32;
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

extern "C" __global__ void __launch_bounds__(32 * WARPS, 3) prepare(const Arguments a) {
    __shared__ u32 peaks[WARPS];
    __shared__ float sums[WARPS];
    let_next_kernel_start();
    if (blockIdx.x >= a.row_blocks) {
        if (a.float_scales) decode_rows<float, float>(a);
        else decode_rows<u8, u32>(a);
    } else if (a.activation == NONE) quantize_rows<NONE>(a, peaks, sums);
    else if (a.activation == GELU_TANH) quantize_rows<GELU_TANH>(a, peaks, sums);
    else if (a.activation == SWIGLU) quantize_rows<SWIGLU>(a, peaks, sums);
    else quantize_rows<RMS_NORM>(a, peaks, sums);
}
