// The group-scale search of eager/search.py.
//
// Tile:     A block takes one row under one trial row scale, and a thread one group at a time.
// Pipeline: Three passes over the group: its peak, its error under each of TRIALS scales, and its codes under the best.
// Why:      It is bound by arithmetic. The later passes hit L1, so no group size needs registers of its own.
#include "arguments.cuh"

constexpr int THREADS = 64;
constexpr int STEPS = 1 << (BITS - 1);  // below zero. Above it there is one fewer

static_assert(LAUNCH_THREADS == THREADS && THREADS == 2 * 32, "the last step adds the sums of two warps");
static_assert(BITS == 5 || BITS == 6, "the widths whose codes are evenly spaced");
static_assert(TRIALS >= 1 && 0x50 + TRIALS <= 0x7f, "the trials of the highest peak, from 8.0 on, are finite in e4m3");
static_assert(alignof(float4) == 16, "rows are aligned to 16 bytes, and a group is a multiple of 4 columns");

// Adding and taking away 1.5 * 2^23 rounds without the slow conversion unit.
INLINE float round_product(float a, float b, float shift = 0.f) { return __fadd_rn(fmaf(a, b, shift), 12582912.f) - 12582912.f; }
INLINE float level(float step, float scale) { return fminf(fmaxf(fmaf(step, scale, 12582912.f) - 12582912.f, -127.f), 127.f); }
INLINE float clamp_step(float step) { return fminf(fmaxf(step, float(-STEPS)), float(STEPS - 2)); }
INLINE float e4m3_value(int byte) { return __int_as_float((byte + (120 << 3)) << 20); }

extern "C" __global__ void __launch_bounds__(THREADS) search(const SearchArguments a) {
    __shared__ float partial[THREADS / 32][3];
    const u64 slot = u64(blockIdx.y) * a.n + blockIdx.x;
    const float inverse = 1.f / a.row_scales[slot];
    const int groups = a.k / a.group_size;
    float totals[3] = {};
    for (int group = threadIdx.x; group < groups; group += THREADS) {
        const u64 start = u64(blockIdx.x) * a.k + group * a.group_size;
        auto for_each_four = [&](auto work) {
            for (u64 at = start; at < start + a.group_size; at += 4) {
                const float4 v = *reinterpret_cast<const float4*>(a.rotated + at);
                const float t[4] = {v.x * inverse, v.y * inverse, v.z * inverse, v.w * inverse};
                work(t, at);
            }
        };
        float peak = STEPS;
        for_each_four([&](const float (&t)[4], u64) {
            for (float value : t) peak = fmaxf(peak, fabsf(value));
        });
        const int first = ((__float_as_int(fminf(peak, 127.f) / STEPS) + (1 << 19)) >> 20) - (120 << 3);

        float errors[TRIALS] = {};
        for_each_four([&](const float (&t)[4], u64) {
#pragma unroll
            for (int trial = 0; trial < TRIALS; ++trial) {
                const float scale = e4m3_value(first + trial), reciprocal = __fdividef(1.f, scale);
                for (float value : t) {
                    const float step = clamp_step(round_product(value, reciprocal, -0.5f));
                    const float miss = fminf(fabsf(value - level(step, scale)), fabsf(level(step + 1, scale) - value));
                    errors[trial] = fmaf(miss, miss, errors[trial]);
                }
            }
        });
        int chosen = first;
#pragma unroll
        for (int trial = 1; trial < TRIALS; ++trial)
            if (errors[trial] < errors[0]) errors[0] = errors[trial], chosen = first + trial;

        const float scale = e4m3_value(chosen), reciprocal = __fdividef(1.f, scale);
        for_each_four([&](const float (&t)[4], u64 at) {
            u32 codes = 0;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                float step = round_product(t[i], reciprocal);
                step = clamp_step(level(step, scale) > t[i] ? step - 1 : step);
                const float low = level(step, scale), high = level(step + 1, scale);
                const bool upper = t[i] - low > (high - low) * (a.dither ? a.dither[at + i] : 0.5f);
                const float kept = upper ? high : low;
                totals[0] += (t[i] - kept) * (t[i] - kept), totals[1] += t[i] * kept, totals[2] += kept * kept;
                codes |= u32(int(step) + STEPS + upper) << 8 * i;
            }
            if (a.codes) *reinterpret_cast<u32*>(a.codes + at) = codes;
        });
        if (a.codes) a.group_scales[u64(blockIdx.x) * groups + group] = chosen;
    }

#pragma unroll
    for (int i = 0; i < 3; ++i) {
        for (int distance = 16; distance; distance /= 2) totals[i] += __shfl_xor_sync(WARP, totals[i], distance);
        if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][i] = totals[i];
    }
    __syncthreads();
    if (threadIdx.x < 3) a.sums[3 * slot + threadIdx.x] = partial[0][threadIdx.x] + partial[1][threadIdx.x];
}
