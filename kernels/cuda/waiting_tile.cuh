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
    u64 start = 0;            // the place of its first run in the output
    int columns[2] = {};      // of each row, from that run on. 0 where there is nothing to write
    u32 gates[2] = {};        // the place of that run's gate

    INLINE explicit WaitingTile(const Output& o) : o(o) {}

    // `strips` are filled. The output is aligned.
    INLINE void place(int row, int left) {
        const int column = left + threadIdx.x % 4 * 8;
        start = u64(row) * o.stride + column;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            columns[r] = row + 8 * r < o.m ? o.n - column : 0;
            if (o.gate.data && columns[r]) gates[r] = vector_of(o.gate, row + 8 * r) - o.gate.data + column;
        }
    }

    INLINE void load(int strip, Residual (&residuals)[2]) const {
        if (!o.residual) return;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            if (32 * strip >= columns[r]) continue;
            residuals[r].values = load_run<8>(o.residual + start + 8 * r * o.stride + 32 * strip);
            if (o.gate.data) residuals[r].gate = load_run<8>(o.gate.data + gates[r] + 32 * strip);
        }
    }

    INLINE void write(int strip, const Residual (&residuals)[2]) const {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const Run<8> run = residuals[r].added(o, strips[strip][r].transposed());
            if (32 * strip < columns[r]) *reinterpret_cast<Run<8>*>(o.out + start + 8 * r * o.stride + 32 * strip) = run;
        }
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
