// The INT8 GEMM for every card from Turing on.
//
// Tile:     A block makes 128 x TILE_N outputs, and each warp 64 x 64 of them, 64 columns of K at a step.
// Pipeline: cp.async fills a ring of STAGES steps in shared memory. ldmatrix reads one half of a step into
//           registers while mma.sync multiplies the other. The sums are then scaled, a LoRA branch is added with
//           16-bit products, and the gate and the residual are applied as the tile is stored.
// Why:      RTX cards have no wgmma or TMA, and 64 to 100 KiB of shared memory. A warp tile of 64 x 64 is the
//           largest whose sums fit in registers, and needs only one ldmatrix for every four products.
#include "mma.cuh"
#include "epilogue.cuh"

constexpr int TILE_M = 128, TILE_K = 64, THREADS = TILE_N;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * TILE_K;
constexpr int COPY_ROWS = THREADS / 4;  // rows that the block copies with one instruction

static_assert(LAUNCH_THREADS == THREADS && TILE_M == 2 * 64, "warps of 64 x 64 cover the tile, two to a column");
static_assert(TILE_N == 128 || TILE_N == 256, "a thread holds the terms of one column, and of at most one row");
static_assert(TILE_K == 4 * 16, "the swizzle permutes four chunks of 16 bytes; K is a multiple of TILE_K");
static_assert(TILE_M % COPY_ROWS == 0 && COPY_ROWS % 8 == 0, "a thread's copies all have the same swizzle");
static_assert(STAGES >= 2, "one stage is filled while another is read");
static_assert(STAGE_BYTES % 128 == 0, "every stage starts at the first bank");
static_assert(LAUNCH_SHARED_BYTES >= STAGES * STAGE_BYTES, "the launch has room for the ring");

// Rows are 64 bytes. Permuting their four chunks spreads the 8 rows of an ldmatrix over all banks.
INLINE u32 swizzled(int row, int chunk) { return row * TILE_K + (chunk ^ (row >> 1 & 3)) * 16; }

// Wait until the oldest stage in flight has arrived, for every thread.
INLINE void await_oldest_stage() {
    cp_async_wait<STAGES - 2>();
    __syncthreads();
}

// A warp's operands for 32 columns of K.
struct Fragments {
    u32 a[4][4], b[4][4];

    INLINE void load(u32 a_address, u32 b_address) {
#pragma unroll
        for (int i = 0; i < 4; ++i) ldmatrix4(a[i], a_address + i * 16 * TILE_K), ldmatrix4(b[i], b_address + i * 16 * TILE_K);
    }

    INLINE void multiply(int (&sums)[4][8][4]) const {
#pragma unroll
        for (int j = 0; j < 8; ++j)
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const int i = j % 2 ? 3 - step : step;  // back and forth, to reuse an operand at each turn
                mma_s8(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
    }
};

#if HAS_MMA_FLOAT
// Add low @ up.T to a warp's tile. These operands are small and in L2, so they go straight to registers.
// The order of K inside a product is free, so each thread of a quad takes 8 neighbouring ranks.
INLINE void add_branch(float (&tile)[4][8][4], const Branch& branch, const Output& o, int top, int left) {
    const int quad = threadIdx.x % 32 / 4;
#pragma unroll 1
    for (int start = 0; start < branch.rank; start += 32) {
        const int own = start + threadIdx.x % 4 * 8;
        auto ranks = [&](const Scalar* matrix, int row) {
            return own < branch.rank ? *reinterpret_cast<const uint4*>(matrix + u64(row) * branch.rank + own) : uint4{};
        };
        uint4 low[8], up[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            low[i] = ranks(branch.low, min(top + 8 * i + quad, o.m - 1));
            up[i] = ranks(branch.up, min(left + 8 * i + quad, o.n - 1));
        }
#pragma unroll
        for (int j = 0; j < 8; ++j)
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const uint4 upper = low[2 * i], lower = low[2 * i + 1];
                mma_float(tile[i][j], {upper.x, lower.x, upper.y, lower.y}, up[j].x, up[j].y);
                mma_float(tile[i][j], {upper.z, lower.z, upper.w, lower.w}, up[j].z, up[j].w);
            }
    }
}
#endif

// The scales and biases of a block's tile. They take the place of the first stage, once that is used up.
struct Terms {
    float2 columns[TILE_N];
    float rows[TILE_M];
};
static_assert(sizeof(Terms) <= STAGE_BYTES, "the terms fit a stage");

// Scale a warp's sums, whose first output is at (top, left), and store them.
INLINE void finish(const int (&sums)[4][8][4], const Terms& terms, const GemmMmaArguments& arguments, int top, int left) {
    const Output& o = arguments.output;
    const int quad = threadIdx.x % 32 / 4;
    float row_scales[8], tile[4][8][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) row_scales[i] = terms.rows[top % TILE_M + 8 * i + quad];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
        const float4 c = *reinterpret_cast<const float4*>(terms.columns + left % TILE_N + 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
            const float scaled = float(sums[i / 4][j][i % 4]) * row_scales[i / 2];
            tile[i / 4][j][i % 4] = i % 2 ? fmaf(scaled, c.z, c.w) : fmaf(scaled, c.x, c.y);
        }
    }
#if HAS_MMA_FLOAT
    add_branch(tile, arguments.branch, o, top, left);
#endif

    // Strip i is in row 8 * (i % 8) + quad, and in half i / 8 of the columns.
    auto strip = [&](int i) {
        Strip strip;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float* pair = tile[i % 8 / 2][i / 8 * 4 + j] + i % 2 * 2;
            strip.set(j, pair[0], pair[1]);
        }
        return strip;
    };
    if (!is_aligned(o)) {
#pragma unroll
        for (int i = 0; i < 16; ++i) strip(i).store(o, top + i % 8 * 8 + quad, left + i / 8 * 32, Residual{});
        return;
    }
#pragma unroll
    for (int first = 0; first < 8; first += 4) {
        RowPlace places[4];
        Residual residuals[4][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) places[i].set(o, top + 8 * (first + i) + quad, left);
        auto each = [&](auto work) {
#pragma unroll
            for (int i = 0; i < 8; ++i) work(places[i / 2], i % 2, residuals[i / 2][i % 2], first + i / 2 + i % 2 * 8);
        };
        if (o.residual) {
            each([&](auto& place, int half, auto& residual, int) { place.load(o, half, residual); });
            each([&](auto& place, int half, auto& residual, int i) { place.write(o, half, residual.added(o, strip(i).transposed())); });
        } else {
            each([&](auto& place, int half, auto&, int i) { place.write(o, half, strip(i).transposed()); });
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS) gemm_mma(const __grid_constant__ GemmMmaArguments arguments) {
    extern __shared__ __align__(128) u8 stages[];
    const Output& o = arguments.output;
    const int lane = threadIdx.x % 32, warp_top = threadIdx.x / 32 % 2 * 64, warp_left = threadIdx.x / 64 * 64;
    const int2 place = tile_place<16>(blockIdx.x, (o.m + TILE_M - 1) / TILE_M, (o.n + TILE_N - 1) / TILE_N);
    const int top = place.y * TILE_M, left = place.x * TILE_N, steps = o.k / TILE_K;

    // Rows past the edge read the last row again, and are never stored.
    constexpr int A_COPIES = TILE_M / COPY_ROWS, COPIES = A_COPIES + TILE_N / COPY_ROWS;
    const int copy_row = threadIdx.x / 4, chunk = threadIdx.x % 4;
    const u8* a = arguments.a + u64(top) * o.k + chunk * 16;
    const u8* b = arguments.b + u64(left) * o.k + chunk * 16;
    u32 offsets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
        offsets[i] = o.k * (i < A_COPIES ? min(copy_row + i * COPY_ROWS, o.m - 1 - top)
                                         : min(copy_row + (i - A_COPIES) * COPY_ROWS, o.n - 1 - left));
    const u32 base = shared_address(stages), copy_target = base + swizzled(copy_row, chunk);
    auto fetch = [&](int step, u32 stage) {
        if (step < steps)
#pragma unroll
            for (int i = 0; i < COPIES; ++i)
                cp_async16(copy_target + stage + i * COPY_ROWS * TILE_K, (i < A_COPIES ? a : b) + (offsets[i] + step * TILE_K));
        cp_async_commit();
    };

    griddep_wait();
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) fetch(step, step * STAGE_BYTES);
    prefetch_residual<THREADS, TILE_N>(o, threadIdx.x, top, left);
    const float2 own_column = column_terms(o, left + threadIdx.x);
    const float own_row = row_scale(o, top + threadIdx.x % TILE_M);

    // Where each lane points ldmatrix. Flipping bit 5 of an address gives the second half of the step.
    const u32 a_read = base + swizzled(warp_top + lane % 16, lane / 16);
    const u32 b_read = base + swizzled(TILE_M + warp_left + lane % 8 + lane / 16 * 8, lane / 8 % 2);
    int sums[4][8][4] = {};
    Fragments first, second;
    await_oldest_stage();
    first.load(a_read, b_read);
    u32 reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        second.load((a_read ^ 32) + reading, (b_read ^ 32) + reading);
        fetch(step + STAGES - 1, writing);
        first.multiply(sums);
        await_oldest_stage();
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
        first.load(a_read + reading, b_read + reading);
        second.multiply(sums);
    }

    Terms& terms = *reinterpret_cast<Terms*>(stages);
    __syncthreads();
    terms.columns[threadIdx.x] = own_column;
    if (threadIdx.x < TILE_M) terms.rows[threadIdx.x] = own_row;
    __syncthreads();
    finish(sums, terms, arguments, top + warp_top, left + warp_left);
}
