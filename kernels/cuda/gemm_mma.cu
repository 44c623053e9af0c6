// The INT8 GEMM for every card from Turing on. A block makes 128 x TILE_N outputs, each warp 64 x 64.
#include "mma.cuh"
#include "output.cuh"

constexpr int TILE_M = 128, TILE_K = 64, THREADS = TILE_N;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * TILE_K;
constexpr int COPY_ROWS = THREADS / 4;  // rows that the block copies with one instruction

struct Arguments {
    Output output;
    const u8* a;
    const u8* b;
};

// Rows are 64 bytes. Permuting their four chunks spreads the 8 rows of an ldmatrix over all banks.
INLINE u32 swizzled(int row, int chunk) { return row * TILE_K + (chunk ^ (row >> 1 & 3)) * 16; }

INLINE void copy_16(u32 target, const u8* source) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(target), "l"(source));
#else
    *static_cast<uint4*>(__cvta_shared_to_generic(target)) = __ldg(reinterpret_cast<const uint4*>(source));
#endif
}

INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;");
#endif
}

INLINE void await_oldest_stage() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
#endif
    __syncthreads();
}

struct Fragments {
    u32 a[4][4], b[4][4];

    INLINE void load(u32 a_address, u32 b_address) {
        auto matrices = [](u32 (&r)[4], u32 address) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) matrices(a[i], a_address + i * 16 * TILE_K), matrices(b[i], b_address + i * 16 * TILE_K);
    }

    INLINE void multiply(int (&sums)[4][8][4]) const {
#pragma unroll
        for (int j = 0; j < 8; ++j)
#pragma unroll
            for (int step = 0; step < 4; ++step) {
                const int i = j % 2 ? 3 - step : step;  // back and forth, to reuse an operand at each turn
                mma(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS) gemm_mma(const Arguments arguments) {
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
                copy_16(copy_target + stage + i * COPY_ROWS * TILE_K, (i < A_COPIES ? a : b) + (offsets[i] + step * TILE_K));
        commit_copies();
    };

    wait_for_previous_kernel();
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) fetch(step, step * STAGE_BYTES);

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

    float2 terms[8][2];
    float row_scales[8];
#pragma unroll
    for (int j = 0; j < 16; ++j) terms[j / 2][j % 2] = o.column_terms(left + warp_left + j / 2 * 8 + lane % 4 * 2 + j % 2);
#pragma unroll
    for (int i = 0; i < 8; ++i) row_scales[i] = o.row_scale(top + warp_top + 8 * i + lane / 4);
#pragma unroll
    for (int i = 0; i < 8; ++i)
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            auto value = [&](int j, int side) {
                return fmaf(float(sums[i / 2][j][i % 2 * 2 + side]) * row_scales[i], terms[j][side].x, terms[j][side].y);
            };
            Strip strip;
#pragma unroll
            for (int j = 0; j < 4; ++j) strip.set(j, value(4 * half + j, 0), value(4 * half + j, 1));
            strip.store(o, top + warp_top + 8 * i + lane / 4, left + warp_left + 32 * half);
        }
}
