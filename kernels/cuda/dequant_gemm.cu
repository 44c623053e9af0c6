// The linear layer for few tokens, on every card from Turing on. It also makes a LoRA's x @ down.T.
//
// Tile:     A block takes 16 * ROW_TILES weight rows and 8 * TOKEN_TILES tokens, and its WARPS warps split K.
//           The order of K inside a product is free, so each thread takes 32 neighbouring columns.
// Pipeline: A thread decodes one step of BITS-bit codes in registers while the next is in flight. The weight is the
//           A operand of mma.sync. The warps add their sums in shared memory.
// Why:      With few tokens the time is that of reading the weight, so its bytes are read once and never written.
#include "decode.cuh"
#include "mma.cuh"
#include "epilogue.cuh"

constexpr int ROWS = 16 * ROW_TILES, TOKENS = 8 * TOKEN_TILES;
constexpr int STEP = 128;  // columns that a quad takes at a time

static_assert((BITS >= 3 && BITS <= 6) || BITS == 8, "the widths that a Chunk decodes");
static_assert(LAUNCH_THREADS == 32 * WARPS && RESIDENT * 32 * WARPS <= 1024, "Turing keeps 1024 threads on an SM");
static_assert(STEP == 4 * 32, "each thread of a quad takes one Chunk; K is a multiple of 32");
static_assert(32 * WARPS % ROWS == 0, "a thread stays on one weight row in the epilogue");
static_assert(TOKENS * (ROWS + 4) * sizeof(int) <= 40 << 10, "the sums fit static shared memory, beside the level table");

extern "C" __global__ void __launch_bounds__(32 * WARPS, RESIDENT) dequant_gemm(const __grid_constant__ DequantGemmArguments a) {
    __shared__ int totals[TOKENS][ROWS + 4];
    __shared__ float2 terms[ROWS];
    const Weight& w = a.weight;
    const Output& o = a.output;
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4, warp = threadIdx.x / 32;
    const int first_row = blockIdx.x * ROWS, first_token = blockIdx.y * TOKENS;
    for (int i = threadIdx.x; i < TOKENS * (ROWS + 4); i += 32 * WARPS) (&totals[0][0])[i] = 0;
    __syncthreads();

    Chunk<BITS> packed[2 * ROW_TILES];
    auto fetch = [&](int start) {
        const int column = start + 32 * member;
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i)  // past the end of the row, zero scales or values add nothing
            packed[i] = column < w.k ? Chunk<BITS>::load(w, min(first_row + 8 * i + quad, w.n - 1), column) : Chunk<BITS>{};
    };
    fetch(warp * STEP);
    const uint4* table = has_codebook(BITS) ? level_table<BITS>(w) : nullptr;
    const int row = threadIdx.x % ROWS;
    if (threadIdx.x < ROWS) terms[row] = column_terms(o, first_row + row);

    int sums[ROW_TILES][TOKEN_TILES][4] = {};
#pragma unroll 1
    for (int start = warp * STEP; start < w.k; start += WARPS * STEP) {
        uint4 decoded[2 * ROW_TILES][2];
#pragma unroll
        for (int i = 0; i < 2 * ROW_TILES; ++i) packed[i].decode(decoded[i], table);
        if (start + WARPS * STEP < w.k) fetch(start + WARPS * STEP);
        griddep_wait();  // this late, so that the first step is decoded meanwhile
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t) {
            const int token = min(first_token + 8 * t + quad, o.m - 1), column = min(start + 32 * member, w.k - 32);
            const uint4* x = reinterpret_cast<const uint4*>(a.values + u64(token) * w.k + column);
#pragma unroll
            for (int unit = 0; unit < 2; ++unit) {
                const uint4 b = x[unit];
#pragma unroll
                for (int r = 0; r < ROW_TILES; ++r) {
                    const uint4 upper = decoded[2 * r][unit], lower = decoded[2 * r + 1][unit];
                    mma_s8(sums[r][t], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
                    mma_s8(sums[r][t], {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
                }
            }
        }
    }

    // Integer sums are exact, so the order in which warps arrive cannot change the result.
#pragma unroll
    for (int r = 0; r < ROW_TILES; ++r)
#pragma unroll
        for (int t = 0; t < TOKEN_TILES; ++t)
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int token = 8 * t + 2 * member + i % 2;
                if (first_token + token < o.m) atomicAdd(&totals[token][16 * r + i / 2 * 8 + quad], sums[r][t][i]);
            }
    griddep_wait();  // for a warp that had no step
    __syncthreads();
    for (int token = threadIdx.x / ROWS; token < min(TOKENS, o.m - first_token); token += 32 * WARPS / ROWS) {
        const float scaled = float(totals[token][row]) * row_scale(o, first_token + token);
        float value = fmaf(scaled, terms[row].x, terms[row].y);
#pragma unroll 2
        for (int r = 0; r < a.branch.rank; r += 8) {
            const Run<8> low = load_run<8>(a.branch.low + u64(first_token + token) * a.branch.rank + r);
            const Run<8> up = load_run<8>(a.branch.up + u64(min(first_row + row, w.n - 1)) * a.branch.rank + r);
#pragma unroll
            for (int i = 0; i < 8; ++i) value = fmaf(low[i], up[i], value);
        }
        store(o, first_token + token, first_row + row, value);
    }
}
