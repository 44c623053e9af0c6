// One row of a layer's input, with the work of a Fusion that comes before the layer.
#pragma once
#include "row_vectors.cuh"

// It is read in runs of COUNT columns.
template <int ACTIVATION, int COUNT>
struct Row {
    static constexpr bool HAS_PREFIX = ACTIVATION == GELU_TANH || ACTIVATION == SWIGLU;
    static constexpr bool IS_NORMED = ACTIVATION == LAYER_NORM;  // an RMSNorm is one whose mean is taken for 0
    static constexpr bool HAS_SCALE = IS_NORMED || ACTIVATION == SIGMOID_GATE;

    const Input& a;
    int k, prefix_columns;
    const Scalar *prefix, *x, *scale, *shift;
    float inverse_deviation = 0, offset = 0;

    INLINE Row(const Input& a, int row)
        : a(a), k(row < a.m ? a.k : 0), prefix_columns(HAS_PREFIX ? a.prefix_columns : 0),
          prefix(a.prefix + u64(row) * prefix_columns), x(a.x + u64(row) * a.x_stride - prefix_columns),
          scale(HAS_SCALE && k ? vector_of(a.scale, row) : nullptr), shift(IS_NORMED && k ? vector_of(a.shift, row) : nullptr) {}

    INLINE Run<COUNT> load(int column) const {
        return column < k ? load_run<COUNT>((HAS_PREFIX && column < prefix_columns ? prefix : x) + column) : Run<COUNT>{};
    }

    // Of the whole row. A norm needs them before `activate`.
    INLINE void set_moments(float sum, float squares) {
        const float share = __fdividef(1.f, a.k), mean = a.activation == LAYER_NORM ? sum * share : 0;
        inverse_deviation = rsqrtf(fmaxf(fmaf(-mean, mean, squares * share), 0) + a.eps);
        offset = -mean * inverse_deviation;
    }

    // Rounded to the activation type, as ComfyUI's own layers would pass it on.
    INLINE Run<COUNT> activate(int column, Run<COUNT> run) const {
        if ((HAS_PREFIX && column < prefix_columns) || column >= k) return run;
        float v[COUNT];
#pragma unroll
        for (int i = 0; i < COUNT; ++i) v[i] = run[i];

        auto each = [&](auto step) {
#pragma unroll
            for (int i = 0; i < COUNT; ++i) v[i] = step(v[i]);
        };
        auto with = [&](const Scalar* vector, auto step) {
            const Run<COUNT> other = load_run<COUNT>(vector + column);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) v[i] = step(v[i], other[i]);
        };
        const Scalar* second_half = x + (k - prefix_columns);
        if (ACTIVATION == GELU_TANH) each([](float u) { return gelu_tanh(u); });
        if (ACTIVATION == GELU) each([](float u) { return gelu(u); });
        if (ACTIVATION == SILU) each([](float u) { return silu(u); });
        if (ACTIVATION == SWIGLU) with(second_half, [](float gate, float u) { return silu(gate) * u; });
        if (ACTIVATION == GEGLU) with(second_half, [](float u, float gate) { return u * gelu(gate); });
        if (ACTIVATION == SIGMOID_GATE) with(scale, [](float u, float gate) { return u * sigmoid(gate); });
        if (IS_NORMED) each([&](float u) { return fmaf(u, inverse_deviation, offset); });
#pragma unroll
        for (int i = 0; i < COUNT; i += 2) run.set(i, v[i], v[i + 1]);
        return IS_NORMED ? modulate(column, run) : run;
    }

    INLINE Run<COUNT> modulate(int column, Run<COUNT> run) const {
        auto vector = [&](const Scalar* start) { return load_run<COUNT>(start + column); };
        if (a.norm_weight) run = multiply_add(run, vector(a.norm_weight), a.norm_bias ? vector(a.norm_bias) : Run<COUNT>{});
        else if (a.norm_bias) run = add(run, vector(a.norm_bias));
        if (scale) run = multiply_add(run, vector(scale), run);
        return shift ? add(run, vector(shift)) : run;
    }
};
