// The blocks of `prepare` that write a weight out as INT8.
#pragma once
#include "decode.cuh"

// A warp decodes up to 32 * UNITS units of one row.
template <int WIDTH, typename Stored, typename Held>
INLINE void decode_rows(const Decoding& job, int block) {
    const Weight& w = job.weight;
    const u32 units = w.k / 16, pieces = (units + 32 * UNITS - 1) / (32 * UNITS);
    const u32 piece = block * (blockDim.x / 32) + threadIdx.x / 32;
    const int row = min(piece / pieces, w.n - 1), first = piece % pieces * 32 * UNITS + threadIdx.x % 32;
    static_assert(alignof(uint2) <= row_alignment(WIDTH), "the widest load is aligned");
    uint2 nibbles[UNITS];
    u32 pairs[UNITS], bits[UNITS];  // a unit's fields in the planes that are 2 bits and 1 bit wide
    Held scales[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        const int unit = min(first + 32 * i, units - 1);
        if (WIDTH != 3) nibbles[i] = __ldcs(reinterpret_cast<const uint2*>(codes_of<WIDTH>(w, row)) + unit);
        if (WIDTH == 6) pairs[i] = __ldcs(reinterpret_cast<const u32*>(codes_of<WIDTH>(w, row) + w.k / 2) + unit);
        if (WIDTH == 3) pairs[i] = __ldcs(reinterpret_cast<const u32*>(codes_of<WIDTH>(w, row)) + unit);
        if (WIDTH % 2) bits[i] = __ldcs(reinterpret_cast<const u16*>(codes_of<WIDTH>(w, row) + w.k / 8 * (WIDTH - 1)) + unit);
        scales[i] = __ldg(reinterpret_cast<const Stored*>(w.group_scales) + scale_index(w, row, unit));
    }
    constexpr bool HAS_TABLE = has_codebook(WIDTH) && sizeof(Stored) == 1;
    const uint4* table = HAS_TABLE ? level_table<WIDTH>(w) : nullptr;  // built while the loads are in flight
    if (piece / pieces >= w.n) return;

    uint4* decoded = reinterpret_cast<uint4*>(job.decoded + u64(row) * w.k) + first;
#pragma unroll
    for (int i = 0; i < UNITS; ++i) {
        if (first + 32 * i >= units) continue;
        if constexpr (WIDTH == 6) decoded[32 * i] = decode_unit(nibbles[i], pairs[i], scales[i]);
        else if constexpr (WIDTH == 5) decoded[32 * i] = decode_five_bits(nibbles[i], bits[i], scales[i]);
        else if constexpr (WIDTH == 4 && HAS_TABLE) decoded[32 * i] = look_up(nibbles[i], table[scales[i]]);
        else if constexpr (WIDTH == 4) decoded[32 * i] = look_up(nibbles[i], codebook_levels<4>(w, scales[i]));
        else if constexpr (HAS_TABLE) decoded[32 * i] = look_up(pairs[i], bits[i], table[scales[i]]);
        else decoded[32 * i] = look_up(pairs[i], bits[i], codebook_levels<3>(w, scales[i]));
    }
}

INLINE void decode_block(const Decoding& job, int block) {
    if constexpr (ODD_WIDTHS) {
        if (job.weight.bits % 2) {
            const bool five_bits = job.weight.bits == 5;
            if (job.weight.float_scales) five_bits ? decode_rows<5, float, float>(job, block) : decode_rows<3, float, float>(job, block);
            else five_bits ? decode_rows<5, u8, u32>(job, block) : decode_rows<3, u8, u32>(job, block);
            return;
        }
    }
    const bool six_bits = job.weight.bits == 6;
    if (job.weight.float_scales) six_bits ? decode_rows<6, float, float>(job, block) : decode_rows<4, float, float>(job, block);
    else six_bits ? decode_rows<6, u8, u32>(job, block) : decode_rows<4, u8, u32>(job, block);
}
