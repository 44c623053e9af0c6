// Codes to INT8: clamp(round_half_even(step * scale), -127, 127). A unit is 16 columns.
// At 6 bits a step is code - 32, and at 5 bits code - 16. At 4 and 3 bits it is the code's entry in the codebook,
// or without one its distance from the middle code.
//
// A row is a plane of the codes' low bits, then one of their top bits. K is a multiple of 64 and a weight starts on
// 16 bytes. So the planes of a row start on 16 bytes at 4 and 6 bits, but only on 8 bytes at 3 and 5.
#pragma once
#include "arguments.cuh"

constexpr bool has_codebook(int width) { return width <= 4; }
constexpr int row_alignment(int width) { return width % 2 ? 8 : 16; }

template <int WIDTH>
INLINE const u8* codes_of(const Weight& w, u32 row) { return w.codes + u64(row) * u32(w.k / 8 * WIDTH); }

INLINE u32 group_of(const Weight& w, u32 unit) { return __umulhi(2 * unit, w.group_inverse); }
INLINE u64 scale_index(const Weight& w, u32 row, u32 unit) { return u64(row) * u32(w.groups) + group_of(w, unit); }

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

// Eight columns, from the codes of the even and of the odd ones, a byte each.
INLINE uint2 decode_codes(u32 even, u32 odd, u32 scale, u32 offset) {
    // The constant goes first. As the second operand it would push each selector into a register.
    auto pair = [&](u32 codes, u32 which) { return decode_pair(__byte_perm(0x64, codes, which), scale, offset); };
    return make_uint2(__byte_perm(pair(even, 0x0504), pair(odd, 0x0504), 0x6240),
                      __byte_perm(pair(even, 0x0706), pair(odd, 0x0706), 0x6240));
}

// Bits 4 to 7 of each byte of `tops` are the top pairs of the same byte of `nibbles`.
INLINE uint2 decode_eight(u32 nibbles, u32 tops, u32 scale, u32 offset) {
    const u32 even = (nibbles & 0x0f0f0f0f) | (tops & 0x30303030);
    const u32 odd = (nibbles >> 4 & 0x0f0f0f0f) | (tops >> 2 & 0x30303030);
    return decode_codes(even, odd, scale, offset);
}

INLINE uint4 decode_unit(uint2 nibbles, u32 pairs, u32 e4m3) {
    // The bits of an e4m3 in an FP16 are worth 1/256 as much, which keeps the offset finite.
    const u32 scale = (e4m3 + (e4m3 & 0x80)) * 0x00800080;
    const u32 offset = fma_half2(scale, 0xe420e420, 0);  // times -(1024 + 32)
    const uint2 low = decode_eight(nibbles.x, __byte_perm(pairs << 4, pairs, 0x5140), scale, offset);
    const uint2 high = decode_eight(nibbles.y, __byte_perm(pairs << 4, pairs, 0x7362), scale, offset);
    return make_uint4(low.x, low.y, high.x, high.y);
}

// Bits 0, 2, 4 and 6 go to bit 4 of a byte each. The product's copies of them overlap only where nothing is read.
INLINE u32 spread_even_bits(u32 bits) { return (bits & 0x55) * 0x00410410 & 0x10101010; }

// The same at 5 bits. The low 16 bits of `tops` are the top bits of the columns.
INLINE uint4 decode_five_bits(uint2 nibbles, u32 tops, u32 e4m3) {
    const u32 scale = (e4m3 + (e4m3 & 0x80)) * 0x00800080;
    const u32 offset = fma_half2(scale, 0xe410e410, 0);  // times -(1024 + 16), which has 7 significant bits: exact
    auto eight = [&](u32 lows, u32 bits) {
        return decode_codes((lows & 0x0f0f0f0f) | spread_even_bits(bits), (lows >> 4 & 0x0f0f0f0f) | spread_even_bits(bits >> 1),
                            scale, offset);
    };
    const uint2 low = eight(nibbles.x, tops), high = eight(nibbles.y, tops >> 8);
    return make_uint4(low.x, low.y, high.x, high.y);
}

// The INT8 values of 16 steps under one scale.
template <typename Step>
INLINE uint4 levels(Step step, float scale) {
    u32 words[4] = {};
#pragma unroll
    for (int i = 0; i < 16; ++i)
        words[i / 4] |= u32(max(min(__float2int_rn(__fmul_rn(step(i), scale)), 127), -127) & 255) << i % 4 * 8;
    return make_uint4(words[0], words[1], words[2], words[3]);
}

// Some converters store float32 scales. They are rare, so this is plain.
INLINE uint4 decode_unit(uint2 nibbles, u32 pairs, float scale) {
    auto code = [&](int i) { return ((i < 8 ? nibbles.x : nibbles.y) >> i % 8 * 4 & 15) | (pairs >> i * 2 & 3) << 4; };
    return levels([&](int i) { return float(int(code(i)) - 32); }, scale);
}

INLINE uint4 decode_five_bits(uint2 nibbles, u32 tops, float scale) {
    auto code = [&](int i) { return ((i < 8 ? nibbles.x : nibbles.y) >> i % 8 * 4 & 15) | (tops >> i & 1) << 4; };
    return levels([&](int i) { return float(int(code(i)) - 16); }, scale);
}

// What the codes of a 4- or 3-bit weight decode to.
template <int WIDTH>
INLINE uint4 codebook_levels(const Weight& w, float scale) {
    constexpr int CODES = 1 << WIDTH;
    return levels([&](int i) { return w.codebook ? __ldg(w.codebook + i % CODES) : float(i % CODES - CODES / 2); }, scale);
}

// The same under each of the 256 e4m3 scales, in shared memory. Every thread of the block calls this.
template <int WIDTH>
INLINE const uint4* level_table(const Weight& w) {
    __shared__ uint4 table[256];
    for (u32 byte = threadIdx.x; byte < 256; byte += blockDim.x) {
        float scale;
        asm("cvt.f32.f16 %0, %1;" : "=f"(scale) : "h"(u16((byte + (byte & 0x80)) << 7)));
        table[byte] = codebook_levels<WIDTH>(w, scale * 256);
    }
    __syncthreads();
    return table;
}

// prmt picks among 8 bytes, so each half of the levels is tried, and a code's top bit then picks the half.
INLINE uint4 look_up(uint2 nibbles, uint4 levels) {
    auto four = [&](u32 codes) {
        const u32 low = __byte_perm(levels.x, levels.y, codes & 0x7777), high = __byte_perm(levels.z, levels.w, codes & 0x7777);
        return __byte_perm(low, high, 0x3210 | (codes >> 1 & 0x4444));
    };
    return make_uint4(four(nibbles.x), four(nibbles.x >> 16), four(nibbles.y), four(nibbles.y >> 16));
}

// At 3 bits one prmt picks a level, once each code has a nibble of its own.
INLINE uint4 look_up(u32 pairs, u32 tops, uint4 levels) {
    auto eight = [&](u32 lows, u32 bits) {
        lows = (lows | lows << 4) & 0x0f0f0f0f, lows = (lows | lows << 2) & 0x33333333;
        bits = (bits | bits << 12) & 0x000f000f, bits = (bits | bits << 6) & 0x03030303, bits = (bits | bits << 3) & 0x11111111;
        const u32 codes = lows | bits << 2;
        return make_uint2(__byte_perm(levels.x, levels.y, codes), __byte_perm(levels.x, levels.y, codes >> 16));
    };
    const uint2 low = eight(__byte_perm(pairs, 0, 0x4140), tops & 0xff), high = eight(__byte_perm(pairs, 0, 0x4342), tops >> 8 & 0xff);
    return make_uint4(low.x, low.y, high.x, high.y);
}

// 32 neighbouring columns of one row, for kernels that decode in registers. e4m3 scales only.
template <int WIDTH>
struct Chunk {
    static_assert((WIDTH == 4 || WIDTH == 6) && alignof(uint4) <= row_alignment(WIDTH), "its loads are aligned");
    uint4 nibbles;
    uint2 pairs;  // at 6 bits
    u32 scales[2];

    // `table` is the `level_table` of a 4-bit weight.
    INLINE void decode(uint4 (&units)[2], const uint4* table = nullptr) const {
        const uint2 first = make_uint2(nibbles.x, nibbles.y), second = make_uint2(nibbles.z, nibbles.w);
        units[0] = WIDTH == 4 ? look_up(first, table[scales[0]]) : decode_unit(first, pairs.x, scales[0]);
        units[1] = WIDTH == 4 ? look_up(second, table[scales[1]]) : decode_unit(second, pairs.y, scales[1]);
    }

    static INLINE Chunk load(const Weight& w, u32 row, u32 column) {
        const u8 *codes = codes_of<WIDTH>(w, row), *scales = w.group_scales + u64(row) * u32(w.groups);
        return {__ldcs(reinterpret_cast<const uint4*>(codes + column / 2)),
                WIDTH == 6 ? __ldcs(reinterpret_cast<const uint2*>(codes + (w.k / 2 + column / 4))) : uint2{},
                {__ldg(scales + group_of(w, column / 16)), __ldg(scales + group_of(w, column / 16 + 1))}};
    }
};

template <>
struct Chunk<5> {
    static_assert(alignof(uint2) <= row_alignment(5), "its loads are aligned");
    uint4 nibbles;
    u32 tops;
    u32 scales[2];

    INLINE void decode(uint4 (&units)[2], const uint4* = nullptr) const {
        units[0] = decode_five_bits(make_uint2(nibbles.x, nibbles.y), tops, scales[0]);
        units[1] = decode_five_bits(make_uint2(nibbles.z, nibbles.w), tops >> 16, scales[1]);
    }

    static INLINE Chunk load(const Weight& w, u32 row, u32 column) {
        const u8 *codes = codes_of<5>(w, row), *scales = w.group_scales + u64(row) * u32(w.groups);
        const uint2* halves = reinterpret_cast<const uint2*>(codes + column / 2);
        const uint2 first = __ldcs(halves), second = __ldcs(halves + 1);
        return {make_uint4(first.x, first.y, second.x, second.y),
                __ldcs(reinterpret_cast<const u32*>(codes + (w.k / 2 + column / 8))),
                {__ldg(scales + group_of(w, column / 16)), __ldg(scales + group_of(w, column / 16 + 1))}};
    }
};

template <>
struct Chunk<3> {
    static_assert(alignof(uint2) <= row_alignment(3), "its loads are aligned");
    uint2 pairs;
    u32 tops;
    u32 scales[2];

    INLINE void decode(uint4 (&units)[2], const uint4* table) const {
        units[0] = look_up(pairs.x, tops, table[scales[0]]), units[1] = look_up(pairs.y, tops >> 16, table[scales[1]]);
    }

    static INLINE Chunk load(const Weight& w, u32 row, u32 column) {
        const u8 *codes = codes_of<3>(w, row), *scales = w.group_scales + u64(row) * u32(w.groups);
        return {__ldcs(reinterpret_cast<const uint2*>(codes + column / 4)),
                __ldcs(reinterpret_cast<const u32*>(codes + (w.k / 4 + column / 8))),
                {__ldg(scales + group_of(w, column / 16)), __ldg(scales + group_of(w, column / 16 + 1))}};
    }
};

template <>
struct Chunk<8> {
    uint4 values[2];

    INLINE void decode(uint4 (&units)[2], const uint4* = nullptr) const { units[0] = values[0], units[1] = values[1]; }

    static INLINE Chunk load(const Weight& w, u32 row, u32 column) {
        const uint4* source = reinterpret_cast<const uint4*>(codes_of<8>(w, row) + column);
        return {{__ldg(source), __ldg(source + 1)}};
    }
};
