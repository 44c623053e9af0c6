// The 6- or 5-bit linear layer for a prompt's worth of tokens on Hopper.
//
// Tile:     A block takes 128 weight rows and TILE_N tokens, 256 columns of K at a step. The two blocks of a cluster
//           take neighbouring rows and share the tokens by multicast.
// Pipeline: TMA fills one ring with packed weights and one with tokens. Two consumer warpgroups each decode 64 rows
//           in registers, as the A operand of wgmma. `prepare` has interleaved the activations to match the
//           64 neighbouring columns that a thread decodes.
// Why:      At these sizes, writing the INT8 weight out takes longer than the GEMM. The packed weight comes through
//           shared memory because a load straight to registers would wait for DRAM at each step.
#include "decode.cuh"
#include "hopper.cuh"
#include "epilogue.cuh"

constexpr int ROWS = 128, SPAN = 256;  // of the weight in one stage; K is a multiple of SPAN
constexpr int TOP_BITS = BITS - 4, TOP_BYTES = SPAN / 8 * TOP_BITS;  // of a code, and of a row in one stage
constexpr int TOPS_AT = ROWS * 128, SCALES_AT = TOPS_AT + ROWS * TOP_BYTES, WEIGHT_BYTES = SCALES_AT + ROWS * 16;
constexpr int TOKEN_BYTES = TILE_N * 128;  // half a span

static_assert(BITS == 5 || BITS == 6, "a plane of nibbles and one of top bits");
static_assert(SPAN / 8 * BITS % 16 == 0 && TOP_BYTES % 16 == 0 && SCALES_AT % 128 == 0, "TMA's rows and boxes are aligned");
static_assert(LAUNCH_THREADS == 3 * 128 && ROWS == 2 * 64, "a producer warpgroup, and two consumers of 64 rows");
static_assert(TILE_N % 32 == 0 && TILE_N <= 256, "the accumulator goes by 32 columns, and wgmma takes at most 256");
static_assert(CLUSTER == 1 || CLUSTER == 2, "the tokens are copied whole or in halves");
static_assert(SPAN == 2 * 128, "a span's nibbles are one row of the 128-byte swizzle, and its tokens two stages");
static_assert(TOKEN_BYTES / CLUSTER % 1024 == 0 && WEIGHT_BYTES % 1024 == 0, "each box starts where the swizzle does");
static_assert(STAGES >= 2 && WEIGHT_STAGES >= 1, "tokens are released only once the next product has begun");
static_assert(LAUNCH_SHARED_BYTES >= STAGES * TOKEN_BYTES + WEIGHT_STAGES * WEIGHT_BYTES + 1023, "room to align both rings");
static_assert(TILE_N * (ROWS + 8) * sizeof(Scalar) <= STAGES * TOKEN_BYTES + WEIGHT_STAGES * WEIGHT_BYTES, "the result is turned in them");

using TokenRing = Ring<STAGES, CLUSTER, TOKEN_BYTES>;
using WeightRing = Ring<WEIGHT_STAGES, 1, WEIGHT_BYTES>;

using Arguments = DequantGemmWgmmaArguments;

INLINE uint4 ld_shared16(u32 address) {
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(address) : "memory");
    return v;
}

INLINE uint2 ld_shared8(u32 address) {
    uint2 v;
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
    return v;
}

INLINE u32 ld_shared1(u32 address) {
    u32 byte;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(byte) : "r"(address) : "memory");
    return byte;
}

INLINE void multiply(const Arguments& a, TokenRing tokens, WeightRing weights, const float* token_scales) {
    const Output& o = a.output;
    // A thread takes two neighbouring weight rows, so that it stores pairs. Every other quad takes
    // them in reverse, which puts the reads of two quads on different banks.
    const u32 member = threadIdx.x % 4, quad = (threadIdx.x - 128) / 4, reversed = quad % 2;
    const u32 rows[2] = {2 * quad + reversed, 2 * quad + 1 - reversed};
    const float2 terms[2] = {column_terms(o, blockIdx.x * ROWS + rows[0]), column_terms(o, blockIdx.x * ROWS + rows[1])};
    Accumulator accumulator = {};
    accumulator.pin();
    u32 previous;
    __builtin_assume(o.k >= SPAN);  // a path around the loop would make ptxas serialise the products
#pragma unroll 1
    for (int span = 0; span < o.k / SPAN; ++span) {
        const u32 stage = weights.await();
        Chunk<BITS> packed[2][2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
#if BITS == 6
            const uint4 pairs = ld_shared16(stage + TOPS_AT + rows[i] * TOP_BYTES + member * 16);
            packed[0][i].pairs = make_uint2(pairs.x, pairs.y), packed[1][i].pairs = make_uint2(pairs.z, pairs.w);
#else
            const uint2 tops = ld_shared8(stage + TOPS_AT + rows[i] * TOP_BYTES + member * 8);
            packed[0][i].tops = tops.x, packed[1][i].tops = tops.y;
#endif
#pragma unroll
            for (u32 half = 0; half < 2; ++half) {
                packed[half][i].nibbles = ld_shared16(stage + rows[i] * 128 + ((2 * member + half) ^ rows[i] % 8) * 16);
#pragma unroll
                for (u32 j = 0; j < 2; ++j) {
                    const u32 group = (16 * span + 4 * member + 2 * half + j) >> a.group_shift;
                    packed[half][i].scales[j] = ld_shared1(stage + SCALES_AT + rows[i] * 16 + group % 16);
                }
            }
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint4 decoded[2][2];
            packed[half][0].decode(decoded[0]), packed[half][1].decode(decoded[1]);
            accumulator.multiply(decoded, tokens.await());
            accumulator.wait<1>();  // so the next half is decoded while this product runs
            if (span || half) tokens.release(previous);
            previous = tokens.advance();
        }
        weights.release(weights.advance());
    }

    // The product is the transpose of the result, so it is turned in the stages, which are now idle.
    accumulator.wait<0>();
    tokens.release(previous);
    asm volatile("bar.sync 1, 320;" ::: "memory");  // the token scales are there too, so the previous kernel has ended
    constexpr int STRIDE = ROWS + 8;                // spreads the tokens of a quad over the banks
    Scalar* tile = static_cast<Scalar*>(__cvta_shared_to_generic(tokens.base));
#pragma unroll
    for (int j = 0; j < TILE_N / 4; ++j) {
        const int token = j / 2 * 8 + 2 * member + j % 2;
        auto value = [&](int i) {
            return fmaf(float(int(accumulator.sums[j / 2 * 4 + j % 2 + 2 * i])) * token_scales[token], terms[i].x, terms[i].y);
        };
        reinterpret_cast<Run<2>*>(tile + token * STRIDE)[quad].set(0, reversed ? value(1) : value(0), reversed ? value(0) : value(1));
    }
    asm volatile("bar.sync 2, 256;" ::: "memory");
    const int column = threadIdx.x % 16 * 8;
#pragma unroll 2
    for (int token = (threadIdx.x - 128) / 16; token < TILE_N; token += 16) {
        const int row = blockIdx.y * TILE_N + token, left = blockIdx.x * ROWS + column;
        store(o, row, left, load_run<8>(tile + token * STRIDE + column), load_residual(o, row, left));
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(384, 1)
dequant_gemm_wgmma(const __grid_constant__ Arguments a) {
    __shared__ float token_scales[TILE_N];
    TokenRing tokens(dynamic_shared());
    WeightRing weights(dynamic_shared() + STAGES * TOKEN_BYTES);
    if (threadIdx.x == 0) {
        prefetch_tensormap(a.values), prefetch_tensormap(a.nibbles), prefetch_tensormap(a.tops), prefetch_tensormap(a.scales);
        tokens.init(), weights.init();
    }
    publish_barriers();
    const int warp = __shfl_sync(WARP, threadIdx.x / 32, 0), k = a.output.k, first_token = blockIdx.y * TILE_N;
    if (warp < 4) {
        setmaxnreg_dec();
        if (warp != 1) griddep_wait();  // the weight does not come from it
        if (threadIdx.x == 0) {
            for (int column = 0; column < k; column += 128, tokens.advance()) {
                const int share = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
                tma_load<CLUSTER>(tokens.claim() + share * 128, a.values, column, first_token + share, tokens.full_barrier());
            }
            tokens.drain();
        }
        if (threadIdx.x == 32)
            for (int column = 0; column < k; column += SPAN, weights.advance()) {
                const u32 stage = weights.claim(), top = blockIdx.x * ROWS;
                tma_load<1>(stage, a.nibbles, column / 2, top, weights.full_barrier());
                tma_load<1>(stage + TOPS_AT, a.tops, k / 2 + column / (8 / TOP_BITS), top, weights.full_barrier());
                tma_load<1>(stage + SCALES_AT, a.scales, column / 16 >> a.group_shift & ~15, top, weights.full_barrier());
            }
        if (warp >= 2) {
            for (int i = threadIdx.x - 64; i < TILE_N; i += 64) token_scales[i] = row_scale(a.output, first_token + i);
            asm volatile("bar.arrive 1, 320;" ::: "memory");
        }
        __syncwarp();
    } else {
        setmaxnreg_inc();
        multiply(a, tokens, weights, token_scales);
    }
}
