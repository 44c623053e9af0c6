// A finished tile of gemm_wgmma, which waits in registers and is written during the next one. Written at once, the
// tiles of all blocks would arrive at L2 together while the tensor cores stood idle.
//
// A warp writes a strip between two of its products, and the tensor cores wait if that takes over a few dozen
// instructions. So addresses are worked out once for the tile, strips are named at compile time, and a residual is
// loaded a step ahead.
#pragma once
#include "epilogue.cuh"

struct WaitingTile {
    static constexpr int STRIPS = TILE_N / 32;

    const Output& o;
    Strip strips[STRIPS][2];  // of the thread's two rows, which lie 8 apart
    RowPlace places[2];

    INLINE explicit WaitingTile(const Output& o) : o(o) {}

    // `strips` are filled. The output is aligned.
    INLINE void place(int row, int left) { places[0].set(o, row, left), places[1].set(o, row + 8, left); }

    INLINE void load(int strip, Residual (&residuals)[2]) const {
        if (o.residual) places[0].load(o, strip, residuals[0]), places[1].load(o, strip, residuals[1]);
    }

    INLINE void write(int strip, const Residual (&residuals)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) places[r].write(o, strip, residuals[r].added(o, strips[strip][r].transposed()));
    }

    // After a block's last tile. The sums' registers are free then, and take all residuals at once.
    INLINE void write_all() const {
        Residual residuals[STRIPS][2];
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) load(i, residuals[i]);
#pragma unroll
        for (int i = 0; i < STRIPS; ++i) write(i, residuals[i]);
    }

    // In place of `place`, for an output that is not aligned.
    INLINE void write_now(int row, int left) {
#pragma unroll 1
        for (int i = 0; i < STRIPS; ++i) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                strips[0][r].store(o, row + 8 * r, left + 32 * i, Residual{});
#pragma unroll
                for (int j = 1; j < STRIPS; ++j) strips[j - 1][r] = strips[j][r];
            }
        }
    }
};
