// Hopper's barriers, tensor copies and warpgroup products, for a tile of 64 x TILE_N.
#pragma once
#include "arguments.cuh"

// An mbarrier in shared memory.
struct Barrier {
    u32 address;

    INLINE Barrier operator[](int i) const { return {address + 8 * i}; }

    INLINE void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

    INLINE void arrive_in_block(u32 rank) const {
        asm volatile("{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}"
                     ::"r"(address), "r"(rank) : "memory");
    }

    INLINE void expect_tx(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    INLINE void mbarrier_wait(u32 parity) const {
        asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
                     ::"r"(address), "r"(parity) : "memory");
    }
};

// Aligned to the 1024 bytes after which the swizzle repeats.
INLINE u32 dynamic_shared() {
    extern __shared__ u8 dynamic[];
    return (shared_address(dynamic) + 1023) & ~1023u;
}

INLINE void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    __syncthreads();
    if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// COUNT stages in shared memory, and one thread's place among them. One thread fills them, and the
// eight consumer warps of each of BLOCKS blocks must release a stage before it is filled again.
template <int COUNT, int BLOCKS, int BYTES>
struct Ring {
    u32 base, stage = 0, parity = 0;
    Barrier filled, emptied;

    INLINE explicit Ring(u32 address) : base(address) {
        __shared__ u64 barriers[2 * COUNT];
        filled = {shared_address(barriers)}, emptied = filled[COUNT];
    }

    INLINE void init() const {
        for (int i = 0; i < COUNT; ++i) filled[i].init(1), emptied[i].init(8 * BLOCKS);
    }

    // Returns the stage that was left.
    INLINE u32 advance() {
        const u32 left = stage;
        if (++stage == COUNT) stage = 0, parity ^= 1;
        return left;
    }

    INLINE Barrier full_barrier() const { return filled[stage]; }

    // Wait until this stage is free, and return its address.
    INLINE u32 claim() const {
        emptied[stage].mbarrier_wait(parity ^ 1);
        filled[stage].expect_tx(BYTES);
        return base + stage * BYTES;
    }

    // The filling thread ends with this: a block must not leave while its neighbour can still signal it.
    INLINE void drain() {
        for (int i = 0; i < COUNT; ++i, advance()) emptied[stage].mbarrier_wait(parity ^ 1);
    }

    // Wait until this stage is full, and return its address.
    INLINE u32 await() const {
        filled[stage].mbarrier_wait(parity);
        return base + stage * BYTES;
    }

    INLINE void release(u32 which) const {
        const u32 lane = threadIdx.x % 32;
        if (lane < BLOCKS) BLOCKS == 1 ? emptied[which].arrive() : emptied[which].arrive_in_block(lane);
    }
};

// The producer warpgroup hands its registers to the two consumers.
INLINE void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
INLINE void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

INLINE void prefetch_tensormap(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Copy a box to this block, or to the same place in all BLOCKS of the cluster. What lies outside the tensor is zero.
template <int BLOCKS>
INLINE void tma_load(u32 target, const TensorMap& map, int column, int row, Barrier full) {
    if (BLOCKS == 1)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(full.address) : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                     " [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(target), "l"(&map), "r"(column), "r"(row), "r"(full.address), "h"(u16((1 << BLOCKS) - 1))
                     : "memory");
}

// Describes rows of 128 bytes with the 128-byte swizzle, 1024 bytes from one group of 8 rows to the next.
INLINE u64 make_smem_descriptor(u32 address) { return u64(0x40000040) << 32 | 1 << 16 | (address & 0x3ffff) >> 4; }

// The accumulator registers as asm operands, 16 for each 32 columns. Operands 0 to 2 are the inputs.
#define FOUR(i) , "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SIXTEEN(i) FOUR(i) FOUR(i + 4) FOUR(i + 8) FOUR(i + 12)
#define NAMES_32 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_64 NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34"
#define NAMES_96 NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define NAMES_128 NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define NAMES_160 NAMES_128 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82"
#define NAMES_192 NAMES_160 ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define NAMES_224 NAMES_192 ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114"
#define NAMES_256 NAMES_224 ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define SUMS_32 SIXTEEN(0)
#define SUMS_64 SUMS_32 SIXTEEN(16)
#define SUMS_96 SUMS_64 SIXTEEN(32)
#define SUMS_128 SUMS_96 SIXTEEN(48)
#define SUMS_160 SUMS_128 SIXTEEN(64)
#define SUMS_192 SUMS_160 SIXTEEN(80)
#define SUMS_224 SUMS_192 SIXTEEN(96)
#define SUMS_256 SUMS_224 SIXTEEN(112)
#define WGMMA_OF(N, TYPES, FLAGS)                                                                       \
    asm volatile("{.reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES \
                 " {" NAMES_##N "}, %0, %1, add" FLAGS ";}" : "+l"(a), "+l"(b), "+r"(add) SUMS_##N)
#define WGMMA(N, TYPES, FLAGS) WGMMA_OF(N, TYPES, FLAGS)
#define WGMMA_REGISTERS_OF(N)                                                                             \
    asm volatile("{.reg .b32 a<4>; mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %1; "                          \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" NAMES_##N "}, {a0, a1, a2, a3}, %2, 1;}" \
                 : "+l"(a01), "+l"(a23), "+l"(b) SUMS_##N)
#define WGMMA_REGISTERS(N) WGMMA_REGISTERS_OF(N)

// One warpgroup's sums: INT32 first, then float32 in the same registers.
struct Accumulator {
    u32 sums[TILE_N / 2];

    // Keeps the compiler from moving uses of the sums across the asynchronous products.
    INLINE void pin() {
#pragma unroll
        for (int i = 0; i < TILE_N / 2; ++i) asm volatile("" : "+r"(sums[i])::"memory");
    }

    // Start the product of two operands that are 128 bytes deep.
    template <bool INTEGER>
    INLINE void multiply(u32 a_address, u32 b_address, bool accumulate) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            u64 a = make_smem_descriptor(a_address) + 2 * part, b = make_smem_descriptor(b_address) + 2 * part;
            u32 add = accumulate || part;
            if (INTEGER) WGMMA(TILE_N, "k32.s32.s8.s8", "");
            else if (DTYPE == 1) WGMMA(TILE_N, "k16.f32.f16.f16", ", 1, 1, 0, 0");
            else WGMMA(TILE_N, "k16.f32.bf16.bf16", ", 1, 1, 0, 0");
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    // The same with the first operand in registers: 32 bytes of each of the thread's two rows.
    INLINE void multiply(const uint4 (&rows)[2][2], u32 b_address) {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            const uint4 upper = rows[0][part / 2], lower = rows[1][part / 2];
            auto join = [](u32 low, u32 high) {
                u64 both;
                asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
                return both;
            };
            u64 a01 = part % 2 ? join(upper.z, lower.z) : join(upper.x, lower.x);
            u64 a23 = part % 2 ? join(upper.w, lower.w) : join(upper.y, lower.y);
            u64 b = make_smem_descriptor(b_address) + 2 * part;
            WGMMA_REGISTERS(TILE_N);
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }

    template <int UNFINISHED>
    INLINE void wait() {
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
        if (UNFINISHED == 0) pin();
    }
};
