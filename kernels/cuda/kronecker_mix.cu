// The outer factor of a Kronecker product, applied to a layer's input. A row is `inputs` segments of equal length,
// and becomes `outputs` weighted sums of them.
//
// Tile:     A block takes one row. A thread takes 8 columns at a time, and then those columns of four sums.
// Pipeline: Load; norm and modulation, or an activation; wait in shared memory; sum in float32 and store.
// Why:      The factor is too small for a GEMM's tiles, and the activated row never crosses DRAM.
#include "block_sum.cuh"
#include "input_row.cuh"

using Arguments = KroneckerMixArguments;

constexpr int STEP = THREADS * 8;           // columns that a block loads at once
constexpr int DEPTH = 16 / sizeof(Scalar);  // steps in flight

struct alignas(16) Weights {  // of one segment, in four sums
    float in_sum[4];
};

static_assert(LAUNCH_THREADS == THREADS && THREADS % 32 == 0, "block_sum adds whole warps");
static_assert(alignof(Run<8>) == 16, "rows, segments and vectors are aligned to 16 bytes");
static_assert(LAUNCH_SHARED_BYTES >= MAX_ROW_BYTES + (MAX_FACTOR + 3) / 4 * MAX_FACTOR * sizeof(Weights),
              "the launch has room for a row and the factor");

template <int ACTIVATION>
INLINE void stage_row(const Arguments& a, Run<8>* staged) {
    Row<ACTIVATION, 8> row(a.input, blockIdx.x);
    float sum = 0, squares = 0;
#pragma unroll 1
    for (int first = threadIdx.x * 8; first < a.input.k; first += DEPTH * STEP) {
        Run<8> loaded[DEPTH];
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) loaded[i] = row.load(first + i * STEP);
#pragma unroll
        for (int i = 0; i < DEPTH; ++i) {
            const int column = first + i * STEP;
            if (column >= a.input.k) break;
            staged[column / 8] = ACTIVATION == NONE || row.IS_NORMED ? loaded[i] : row.activate(column, loaded[i]);
            if (!row.IS_NORMED) continue;
            squares += sum_of_squares(loaded[i]);
#pragma unroll
            for (int j = 0; j < 8; ++j) sum += loaded[i][j];
        }
    }
    if (!row.IS_NORMED) return;
    row.set_moments(block_sum<0>(sum), block_sum<1>(squares));
    for (int column = threadIdx.x * 8; column < a.input.k; column += STEP) staged[column / 8] = row.activate(column, staged[column / 8]);
}

INLINE void store_sums(const Arguments& a, const Run<8>* staged, const Weights* weights, u32 fours) {
    const u32 runs = a.input.k / 8 / a.inputs;  // in a segment
    for (u32 task = threadIdx.x; task < fours * runs; task += THREADS) {
        const u32 four = task / runs, run = task % runs;
        float sums[4][8] = {};
#pragma unroll 4
        for (u32 segment = 0; segment < a.inputs; ++segment) {
            const Run<8> values = staged[segment * runs + run];
            const Weights weight = weights[four * a.inputs + segment];
#pragma unroll
            for (int i = 0; i < 32; ++i) sums[i / 8][i % 8] = fmaf(weight.in_sum[i / 8], values[i % 8], sums[i / 8][i % 8]);
        }
        Scalar* out = a.out + ((u64(blockIdx.x) * a.outputs + 4 * four) * runs + run) * 8;
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (4 * four + i < a.outputs) store_run(out + i * runs * 8, sums[i]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 7) kronecker_mix(const __grid_constant__ Arguments a) {
    extern __shared__ Run<8> staged[];
    Weights* weights = reinterpret_cast<Weights*>(staged + a.input.k / 8);
    const u32 fours = (a.outputs + 3) / 4;
    griddep_wait();
    for (u32 i = threadIdx.x; i < 4 * fours * a.inputs; i += THREADS) {
        const u32 output = i / a.inputs, segment = i % a.inputs;
        weights[output / 4 * a.inputs + segment].in_sum[output % 4] = output < a.outputs ? widen(a.outer[i]) : 0.f;
    }

    const int activation = a.input.activation;
    if (activation == NONE) stage_row<NONE>(a, staged);
    else if (activation == GELU_TANH) stage_row<GELU_TANH>(a, staged);
    else if (activation == SWIGLU) stage_row<SWIGLU>(a, staged);
    else if (activation == GEGLU) stage_row<GEGLU>(a, staged);
    else if (activation == GELU) stage_row<GELU>(a, staged);
    else if (activation == SILU) stage_row<SILU>(a, staged);
    else if (activation == SIGMOID_GATE) stage_row<SIGMOID_GATE>(a, staged);
    else stage_row<LAYER_NORM>(a, staged);
    __syncthreads();
    store_sums(a, staged, weights, fours);
}
