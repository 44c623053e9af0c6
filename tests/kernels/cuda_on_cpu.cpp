// Runs the decoders and the search of kernels/cuda on the CPU, one thread after the other. It stands in for scalar.cuh
// and for the intrinsics, and counts the loads that are misaligned or outside the weight.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Scalar = float;
#define INLINE inline
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
constexpr u32 WARP = ~0u;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
uint2 threadIdx, blockIdx, blockDim;

u64 allowed[3][2];  // the first and the last address of each tensor
int faults;

template <typename T>
T __ldg(const T* address) {
    const u64 at = u64(address);
    const bool inside = std::any_of(allowed, allowed + 3, [&](auto& span) { return span[0] <= at && at + sizeof(T) <= span[1]; });
    if (inside && at % sizeof(T) == 0) return *address;
    ++faults;
    return T{};
}
#define __ldcs __ldg

long min(long a, long b) { return std::min(a, b); }
long max(long a, long b) { return std::max(a, b); }
void __syncthreads() {}
float __shfl_xor_sync(u32, float, int) { return 0; }
u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
float __fmul_rn(float a, float b) { return a * b; }
float __fadd_rn(float a, float b) { return a + b; }
float __fdividef(float a, float b) { return a / b; }
#define __expf std::exp
int __float2int_rn(float a) { return std::lrint(a); }
float __int_as_float(int bits) { float value; return std::memcpy(&value, &bits, 4), value; }
int __float_as_int(float value) { int bits; return std::memcpy(&bits, &value, 4), bits; }

u32 __byte_perm(u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32((u64(b) << 32 | a) >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

double from_half(u16 half) {
    const int exponent = half >> 10 & 31;
    return std::ldexp(half % 1024 + (exponent ? 1024 : 0), std::max(exponent, 1) - 25) * (half >> 15 ? -1 : 1);
}

u16 to_half(double value) {
    const int exponent = std::max(std::ilogb(value), -14);
    return std::signbit(value) << 15 | min((exponent + 14) * 1024 + std::lrint(std::ldexp(std::fabs(value), 10 - exponent)), 0x7c00);
}

template <typename Work, typename... Words>
u32 by_halves(Work work, Words... words) { return u16(work(u16(words)...)) | u32(u16(work(u16(words >> 16)...))) << 16; }

u32 __vmins2(u32 a, u32 b) { return by_halves([](int16_t x, int16_t y) { return min(x, y); }, a, b); }
u32 __vmaxs2(u32 a, u32 b) { return by_halves([](int16_t x, int16_t y) { return max(x, y); }, a, b); }

// Each line of PTX becomes a call of the function that is named for its instruction.
void cvt_f32_f16(float& result, u16 half) { result = from_half(half); }
void min_xorsign_abs_f16x2(u32& a, u32 b) {
    a = by_halves([](u16 x, u16 y) { return min(x & 0x7fff, y & 0x7fff) | ((x ^ y) & 0x8000); }, a, b);
}
void fma_rn_f16x2(u32& result, u32 a, u32 b, u32 c) {
    result = by_halves([](u16 x, u16 y, u16 z) { return to_half(from_half(x) * from_half(y) + from_half(z)); }, a, b, c);
}

#include "decode_rows.cuh"
#include "search.cu"

// The first run of a block fills its table in shared memory, as there is no barrier.
template <typename Work>
void run_block(u32 threads, Work work) {
    blockDim.x = threads;
    for (int run = 0; run < 2; ++run)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) work();
}

template <int WIDTH>
void decode_chunks(const Decoding& job) {
    const Weight& w = job.weight;
    const uint4* table = nullptr;
    if (has_codebook(WIDTH)) run_block(32, [&] { table = level_table<WIDTH>(w); });
    for (int row = 0; row < w.n; ++row)
        for (int column = 0; column < w.k; column += 32)
            Chunk<WIDTH>::load(w, row, column).decode(*reinterpret_cast<uint4(*)[2]>(job.decoded + row * w.k + column), table);
}

extern "C" {
void decode_to_scratch(const Decoding* job, u32 threads) {
    for (int block = 0; block < job->blocks; ++block) run_block(threads, [&] { decode_block(*job, block); });
}

void decode_in_registers(const Decoding* job) {
    void (*by_bits[])(const Decoding&) = {decode_chunks<3>, decode_chunks<4>, decode_chunks<5>, decode_chunks<6>};
    by_bits[job->weight.bits - 3](*job);
}

void search_rows(const SearchArguments* a) {
    for (blockIdx.x = 0; blockIdx.x < a->n; ++blockIdx.x) run_block(THREADS, [&] { search(*a); });
}
}
