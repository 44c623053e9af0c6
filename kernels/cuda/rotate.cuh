// Activations to INT8. A thread holds runs of 16 columns, and the four threads of a quad 64 neighbouring columns.
// The Hadamard matrix is one 4 x 4 step for each base-4 digit of the column. A step is all ones, with -1 where the
// digits add up to 3.
#pragma once
#include "mma.cuh"

// The step for the digit that is worth STRIDE columns has two halves. First, neighbours become their sum and difference.
template <int STRIDE>
INLINE void begin_in_thread(float (&v)[16]) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        float* q = v + j / STRIDE * 2 * STRIDE + j % STRIDE;
        const float sum = q[0] + q[STRIDE];
        q[STRIDE] = q[0] - q[STRIDE], q[0] = sum;
    }
}

template <int STRIDE>
INLINE void finish_in_thread(float (&v)[16]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
        float* q = v + j * (4 / STRIDE);
        const float s01 = q[0], d01 = q[STRIDE], s23 = q[2 * STRIDE], d23 = q[3 * STRIDE];
        q[0] = s01 + d23, q[STRIDE] = s01 - d23, q[2 * STRIDE] = s23 + d01, q[3 * STRIDE] = s23 - d01;
    }
}

// The step for a digit whose four values lie in lanes that are `distance` apart.
INLINE void mix_across_lanes(float (&v)[16], int distance) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const float other = __shfl_xor_sync(WARP, v[i], distance);
        v[i] = v[i] + other + __shfl_xor_sync(WARP, v[i] - other, 2 * distance);
    }
}

// The step for the fourth digit, where a thread holds two of its values and the next quad the other two.
INLINE void mix_across_quads(float (&v)[2][16]) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const float sum = v[0][i] + v[1][i], difference = __shfl_xor_sync(WARP, v[0][i] - v[1][i], 4);
        v[0][i] = sum + difference, v[1][i] = sum - difference;
    }
}

// A quad's 64 columns. One product takes the third digit, which spares its shuffles, and begins the first two.
// That is exact: the operands have 16 bits already, and the sums are float32.
INLINE void rotate64(const Run<16>& run, float (&v)[16]) {
#if HAS_MMA_FLOAT
    constexpr u32 NEGATED = 0x80008000;
    const u32 lane = threadIdx.x % 32;
    const u32 signs = ONES ^ (lane % 4 + lane / 8 == 3 ? NEGATED : 0) ^ (lane & 4 ? 0x80000000 : 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const u32* words = run.words + i / 2 * 4;
        float sums[4] = {};
        mma_float(sums, {words[0], words[1], words[2], words[3]}, signs, i % 2 ? signs ^ NEGATED : signs);
#pragma unroll
        for (int j = 0; j < 4; ++j) v[4 * i + j] = sums[j];
    }
#else
#pragma unroll
    for (int i = 0; i < 16; ++i) v[i] = run[i];
    mix_across_lanes(v, 1);
    begin_in_thread<1>(v), begin_in_thread<4>(v);
#endif
    finish_in_thread<1>(v), finish_in_thread<4>(v);
}

// As bits, so that a NaN wins. The rotation has spread any NaN to v[0].
INLINE u32 peak_bits(const float (&v)[16]) {
    float peak = 0;
#pragma unroll
    for (int i = 1; i < 16; ++i) peak = fmaxf(peak, fabsf(v[i]));
    return max(__float_as_uint(peak), __float_as_uint(v[0]) & 0x7fffffff);
}

INLINE void store_int8(u8* row, u32 column, const float (&v)[16], float factor, bool interleave) {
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

INLINE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(WARP, value);
#else
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(WARP, value, distance));
    return value;
#endif
}

// What the peak of a rotated row decides.
struct Rounding {
    float scale;   // of the row
    float factor;  // for store_int8

    INLINE Rounding(u32 peak, int rotation) {
        const float top = __uint_as_float(max(peak, __float_as_uint(1e-27f)));
        scale = top * (rotation == 64 ? 1.f / (127 * 8) : 1.f / (127 * 16));
        factor = __fdividef(127.f, top);
    }
};
