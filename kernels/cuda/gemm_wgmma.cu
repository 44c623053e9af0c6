// The INT8 GEMM for Hopper.
//
// Tile:     Persistent blocks of 128 x TILE_N outputs, 128 bytes of K at a step. Each of two consumer warpgroups
//           takes 64 rows. The CLUSTER blocks of a cluster lie one above another.
// Pipeline: One producer thread fills a ring of STAGES steps by TMA, two warps fetch scales, and the consumers issue
//           wgmma. A LoRA branch is a few more steps of the same ring, in 16-bit floats on the scaled sums.
//           A finished tile is stored during the next one.
// Why:      Only wgmma reaches the card's INT8 rate, and L2 cannot feed it unless a cluster shares each weight
//           tile by multicast.
#include "hopper.cuh"
#include "waiting_tile.cuh"

constexpr int TILE_M = 128, DEPTH = 128;  // a step is DEPTH bytes of each row
constexpr int A_BYTES = TILE_M * DEPTH, STAGE_BYTES = A_BYTES + TILE_N * DEPTH;
constexpr int STRIPS = WaitingTile::STRIPS;
constexpr bool WAITS = DTYPE != 2;  // FP32 has no registers for a tile to wait in

static_assert(LAUNCH_THREADS == 3 * 128 && TILE_M == 2 * 64, "a producer warpgroup, and two consumers of 64 rows");
static_assert(TILE_N % 32 == 0 && TILE_N <= 256, "a strip has 32 columns, and wgmma takes at most 256");
static_assert(CLUSTER == 1 || CLUSTER == 2, "a weight tile is copied whole or in halves");
static_assert(DEPTH == 128, "a row of a stage is one row of the 128-byte swizzle");
static_assert(A_BYTES / 2 % 1024 == 0 && TILE_N / CLUSTER * DEPTH % 1024 == 0, "each box starts where the swizzle does");
static_assert(STAGES >= 2, "a stage is released only once the next product has begun");
static_assert(LAUNCH_SHARED_BYTES >= STAGES * STAGE_BYTES + 1023, "the launch has room to align the ring");

using Stages = Ring<STAGES, CLUSTER, STAGE_BYTES>;

using Arguments = GemmWgmmaArguments;

struct Terms {
    float2 columns[TILE_N];
    float rows[TILE_M];
};

struct Block {
    const Arguments& arguments;
    Terms* terms;  // two, used by turns
    u32 rank;
    Barrier terms_filled, terms_emptied;

    INLINE int steps() const { return (arguments.output.k + DEPTH - 1) / DEPTH; }

    template <typename Work>
    INLINE void for_each_tile(Work work) const {
        const u32 rows = (arguments.output.m + CLUSTER * TILE_M - 1) / (CLUSTER * TILE_M);
        const u32 columns = (arguments.output.n + TILE_N - 1) / TILE_N;
        u32 turn = 0;
        for (u32 tile = blockIdx.x / CLUSTER; tile < rows * columns; tile += gridDim.x / CLUSTER) {
            const int2 place = tile_place<8>(tile, rows, columns);
            work((place.y * CLUSTER + rank) * TILE_M, place.x * TILE_N, turn++);
        }
    }

    INLINE void copy_operands(Stages ring) const {
        for_each_tile([&](int top, int left, u32) {
            griddep_wait();
            for (int step = 0; step < steps() + arguments.branch_steps; ++step, ring.advance()) {
                const bool low = step >= steps();
                const int column = (low ? step - steps() : step) * DEPTH, share = rank * (TILE_N / CLUSTER);
                const u32 stage = ring.claim();
                const Barrier full = ring.full_barrier();
                tma_load<1>(stage, low ? arguments.low : arguments.a, column, top, full);
                tma_load<CLUSTER>(stage + A_BYTES + share * DEPTH, low ? arguments.up : arguments.b, column, left + share, full);
            }
        });
        ring.drain();
    }

    INLINE void fetch_terms() const {
        const Output& o = arguments.output;
        for_each_tile([&](int top, int left, u32 turn) {
            Terms& target = terms[turn % 2];
            terms_emptied[turn % 2].mbarrier_wait(turn / 2 % 2 ^ 1);
#pragma unroll 2
            for (int i = threadIdx.x - 64; i < TILE_N; i += 64) target.columns[i] = column_terms(o, left + i);
            griddep_wait();  // the consumer warps wait for these terms, so they need not
#pragma unroll 2
            for (int i = threadIdx.x - 64; i < TILE_M; i += 64) target.rows[i] = row_scale(o, top + i);
            terms_filled[turn % 2].arrive();
        });
    }

    INLINE void multiply(Stages ring, int group) const {
        const Output& o = arguments.output;
        const int row = group * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
        Accumulator accumulator;
        WaitingTile waiting(o);

        for_each_tile([&](int top, int left, u32 turn) {
            u32 previous;
            auto take_step = [&](int step) {
                const u32 stage = ring.await();
                accumulator.multiply<true>(stage + group * (A_BYTES / 2), stage + A_BYTES, step);
                accumulator.wait<1>();
                if (step) ring.release(previous);
                previous = ring.advance();
            };
            Residual residuals[2];
            if (WAITS) waiting.load(0, residuals);
#pragma unroll
            for (int i = 0; i < WAITS * STRIPS; ++i) {
                if (i == 0 || i < steps()) take_step(i);
                waiting.write(i, residuals);
                if (i + 1 < STRIPS) waiting.load(i + 1, residuals);
                __syncwarp();
            }
#pragma unroll 1
            for (int step = WAITS * STRIPS; step < steps(); ++step) take_step(step);

            prefetch_residual<256, TILE_N>(o, threadIdx.x - 128, top, left);
            terms_filled[turn % 2].mbarrier_wait(turn / 2 % 2);
            const Terms& t = terms[turn % 2];
            const float row_scales[2] = {t.rows[row], t.rows[row + 8]};
            accumulator.wait<0>();
            ring.release(previous);

            u32(&sums)[TILE_N / 2] = accumulator.sums;
#pragma unroll
            for (int j = 0; j < TILE_N / 8; ++j) {
                const float4 c = *reinterpret_cast<const float4*>(t.columns + 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float scaled = float(int(sums[4 * j + i])) * row_scales[i / 2];
                    sums[4 * j + i] = __float_as_uint(i % 2 ? fmaf(scaled, c.z, c.w) : fmaf(scaled, c.x, c.y));
                }
            }
            terms_emptied[turn % 2].arrive();

#pragma unroll 1
            for (int step = 0; DTYPE != 2 && step < arguments.branch_steps; ++step, ring.advance()) {
                const u32 stage = ring.await();
                accumulator.pin();
                accumulator.multiply<false>(stage + group * (A_BYTES / 2), stage + A_BYTES, true);
                accumulator.wait<0>();
                ring.release(ring.stage);
            }

#pragma unroll
            for (int i = 0; i < 2 * STRIPS; ++i) {
                Strip& strip = waiting.strips[i / 2][i % 2];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    const u32* pair = sums + 16 * (i / 2) + 4 * j + 2 * (i % 2);
                    strip.set(j, __uint_as_float(pair[0]), __uint_as_float(pair[1]));
                }
                const int strip_row = top + row + 8 * (i % 2), strip_left = left + 32 * (i / 2);
                if (!WAITS) strip.store(o, strip_row, strip_left, Strip::residual(o, strip_row, strip_left));
            }
            if (WAITS) is_aligned(o) ? waiting.place(top + row, left) : waiting.write_now(top + row, left);
            __syncwarp();
        });
        if (WAITS) waiting.write_all();
    }
};

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
gemm_wgmma(const __grid_constant__ Arguments arguments) {
    __shared__ __align__(16) Terms terms[2];
    __shared__ u64 barriers[4];
    const Barrier terms_filled = {shared_address(barriers)}, terms_emptied = terms_filled[2];
    const Stages ring(dynamic_shared());
    if (threadIdx.x == 0) {
        ring.init();
        prefetch_tensormap(arguments.a), prefetch_tensormap(arguments.b);
        for (int i = 0; i < 2; ++i) terms_filled[i].init(64), terms_emptied[i].init(256);
    }
    publish_barriers();
    launch_dependents();
    const Block block = {arguments, terms, blockIdx.x % CLUSTER, terms_filled, terms_emptied};
    const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0);
    if (warp < 4) {
        setmaxnreg_dec();
        if (threadIdx.x == 0) block.copy_operands(ring);
        if (warp >= 2) block.fetch_terms();
        __syncwarp();
    } else {
        setmaxnreg_inc();
        block.multiply(ring, warp / 4 - 1);
    }
}
