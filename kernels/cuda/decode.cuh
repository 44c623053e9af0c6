// 6-bit codes to INT8: clamp(round_half_even((code - 32) * scale), -127, 127). A unit is 16 columns.
#pragma once
#include "scalar.cuh"

struct Weight {
    const u8* codes;
    const u8* group_scales;
    int n, k;
    int groups;         // in a row
    u32 group_inverse;  // ceil(2^31 / units in a group)

    INLINE const u8* nibbles(int row) const { return codes + u64(row) * (k / 4 * 3); }
    INLINE const u8* pairs(int row) const { return nibbles(row) + k / 2; }
    INLINE u32 group_of(u32 unit) const { return __umulhi(2 * unit, group_inverse); }
    INLINE u64 scale_index(int row, int unit) const { return u64(row) * groups + group_of(unit); }
};

INLINE u32 fma_half2(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Two codes, each held as the FP16 1024 + code, to two INT8 in the low bytes. Only the last step rounds:
// code - 32 has 6 significant bits and an e4m3 scale has 4, so their product fits an FP16.
INLINE u32 decode_pair(u32 biased, u32 scale, u32 offset) {
    constexpr u32 HALF_256 = 0x5c005c00, HALF_1536 = 0x66006600;  // from 1024 to 2048 an FP16 is an integer
    u32 product = fma_half2(biased, scale, offset);
#if __CUDA_ARCH__ >= 860
    asm("min.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(product) : "r"(0x37f037f0));  // 127 / 256
    return fma_half2(product, HALF_256, HALF_1536);
#else
    return __vmins2(__vmaxs2(fma_half2(product, HALF_256, HALF_1536), 0x65816581), 0x667f667f);
#endif
}

// Eight columns. Bits 4 to 7 of each byte of `tops` are the top pairs of the same byte of `nibbles`.
INLINE uint2 decode_eight(u32 nibbles, u32 tops, u32 scale, u32 offset) {
    const u32 even = (nibbles & 0x0f0f0f0f) | (tops & 0x30303030);
    const u32 odd = (nibbles >> 4 & 0x0f0f0f0f) | (tops >> 2 & 0x30303030);
    // The constant goes first. As the second operand it would push each selector into a register.
    auto pair = [&](u32 codes, u32 which) { return decode_pair(__byte_perm(0x64, codes, which), scale, offset); };
    return make_uint2(__byte_perm(pair(even, 0x0504), pair(odd, 0x0504), 0x6240),
                      __byte_perm(pair(even, 0x0706), pair(odd, 0x0706), 0x6240));
}

INLINE uint4 decode_unit(uint2 nibbles, u32 pairs, u32 e4m3) {
    // The bits of an e4m3 in an FP16 are worth 1/256 as much, which keeps the offset finite.
    const u32 scale = (e4m3 + (e4m3 & 0x80)) * 0x00800080;
    const u32 offset = fma_half2(scale, 0xe420e420, 0);  // times -(1024 + 32)
    const uint2 low = decode_eight(nibbles.x, __byte_perm(pairs << 4, pairs, 0x5140), scale, offset);
    const uint2 high = decode_eight(nibbles.y, __byte_perm(pairs << 4, pairs, 0x7362), scale, offset);
    return make_uint4(low.x, low.y, high.x, high.y);
}

// Some converters store float32 scales. They are rare, so this is plain.
INLINE uint4 decode_unit(uint2 nibbles, u32 pairs, float scale) {
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const int code = ((i < 8 ? nibbles.x : nibbles.y) >> i % 8 * 4 & 15) | (pairs >> i * 2 & 3) << 4;
        words[i / 4] |= u32(max(min(__float2int_rn((code - 32) * scale), 127), -127) & 255) << i % 4 * 8;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// 32 neighbouring columns of one row, for kernels that decode in registers. e4m3 scales only.
struct Packed32 {
    uint4 nibbles;
    uint2 pairs;
    u32 scales[2];

    INLINE void decode(uint4 (&units)[2]) const {
        units[0] = decode_unit(make_uint2(nibbles.x, nibbles.y), pairs.x, scales[0]);
        units[1] = decode_unit(make_uint2(nibbles.z, nibbles.w), pairs.y, scales[1]);
    }
};
