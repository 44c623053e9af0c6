// The activation type, chosen by DTYPE (0 BF16, 1 FP16, 2 FP32). Users have no CUDA headers, so this is PTX.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__
constexpr u32 WARP = 0xffffffffu;

#if DTYPE == 2
using Scalar = float;
INLINE float widen(Scalar value) { return value; }
INLINE Scalar narrow(float value) { return value; }
#else
using Scalar = u16;

INLINE float widen(Scalar value) {
#if DTYPE == 0
    return __uint_as_float(u32(value) << 16);
#else
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value));
    return wide;
#endif
}

INLINE Scalar narrow(float value) {
    Scalar result;
#if DTYPE == 1
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value));
#elif __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result) : "f"(value));
#else
    const u32 bits = __float_as_uint(value);
    result = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
    return result;
}

INLINE u32 narrow_pair(float low, float high) {
    u32 pair;
#if __CUDA_ARCH__ < 800
    pair = narrow(low) | u32(narrow(high)) << 16;
#elif DTYPE == 0
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
    return pair;
}
#endif

// COUNT neighbouring scalars, moved up to 16 bytes at a time.
template <int COUNT>
struct alignas(COUNT * sizeof(Scalar) < 16 ? COUNT * sizeof(Scalar) : 16) Run {
    u32 words[COUNT * sizeof(Scalar) / 4];

    INLINE float operator[](int i) const {
#if DTYPE == 2
        return __uint_as_float(words[i]);
#elif DTYPE == 0
        return __uint_as_float(i & 1 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
#else
        return widen(Scalar(words[i / 2] >> (i & 1) * 16));
#endif
    }

    // Set the scalars i and i + 1, for an even i.
    INLINE void set(int i, float low, float high) {
#if DTYPE == 2
        words[i] = __float_as_uint(low), words[i + 1] = __float_as_uint(high);
#else
        words[i / 2] = narrow_pair(low, high);
#endif
    }
};

template <int COUNT>
INLINE Run<COUNT> load_run(const Scalar* source) { return *reinterpret_cast<const Run<COUNT>*>(source); }

template <int COUNT>
INLINE void store_run(Scalar* target, const float (&values)[COUNT]) {
    Run<COUNT> run;
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) run.set(i, values[i], values[i + 1]);
    *reinterpret_cast<Run<COUNT>*>(target) = run;
}

// a * b + c, rounded once. 16-bit scalars go two to an instruction.
template <int COUNT>
INLINE Run<COUNT> multiply_add(Run<COUNT> a, const Run<COUNT>& b, const Run<COUNT>& c) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
#if DTYPE == 1
        asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a.words[i / 2]) : "r"(b.words[i / 2]), "r"(c.words[i / 2]));
#elif DTYPE == 0 && __CUDA_ARCH__ >= 800
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a.words[i / 2]) : "r"(b.words[i / 2]), "r"(c.words[i / 2]));
#else
        a.set(i, fmaf(a[i], b[i], c[i]), fmaf(a[i + 1], b[i + 1], c[i + 1]));
#endif
    }
    return a;
}

constexpr u32 ONES = DTYPE == 0 ? 0x3f803f80 : DTYPE == 1 ? 0x3c003c00 : 0x3f800000;  // a word of a Run

template <int COUNT>
INLINE Run<COUNT> add(const Run<COUNT>& a, const Run<COUNT>& b) {
    Run<COUNT> ones;
#pragma unroll
    for (u32& word : ones.words) word = ONES;
    return multiply_add(a, ones, b);
}

template <typename Number>
INLINE Number warp_sum(Number value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(WARP, value, distance);
    return value;
}

#if __CUDA_ARCH__ >= 800
INLINE int warp_sum(int value) { return __reduce_add_sync(WARP, value); }
#endif

// One instruction, good to 11 bits. The activations are rounded to 8.
INLINE float tanh_approx(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }  // tanh_approx is coarse near 0
INLINE float silu(float x) { return fmaf(0.5f * x, tanh_approx(0.5f * x), 0.5f * x); }
INLINE float gelu_tanh(float x) { return fmaf(0.5f * x, tanh_approx(x * fmaf(0.03567741f, x * x, 0.79788456f)), 0.5f * x); }
INLINE float gelu(float x) { return fmaf(0.5f * x, erff(0.70710678f * x), 0.5f * x); }

INLINE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Programmatic dependent launch (PDL): from sm_90 a kernel may start while the one before it still runs,
// and wait only when it needs its results.
INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void griddep_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
