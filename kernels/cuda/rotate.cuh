// Activations to INT8. A warp takes 512 columns of a row at a time, and each lane a run of 16.
#pragma once
#include "scalar.cuh"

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

INLINE u32 warp_max(u32 value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(WARP, value, distance));
    return value;
}

// What a lane needs to store its rotated runs, once the peak of the row is known.
struct Rounding {
    float scale;   // of the row
    float factor;  // for store_int8
    int place;     // of the lane's run among the warp's 512 columns

    INLINE Rounding(u32 peak, int lane, int rotation) {
        const float top = __uint_as_float(max(peak, __float_as_uint(1e-27f)));
        const int low_bits = rotation == 64 ? 1 : 5;
        scale = top * (rotation == 64 ? 1.f / (127 * 8) : 1.f / (127 * 16));
        factor = __fdividef(127.f, top) * digit_sign(lane, 0) * (rotation == 64 ? 1.f : digit_sign(lane, 2));
        place = 16 * ((lane & ~(3 * low_bits)) | (lane & low_bits) << 1 | (lane >> 1 & low_bits));
    }
};
