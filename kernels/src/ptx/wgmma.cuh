// The warpgroup matrix instruction of sm_90a.
#pragma once
#include "ptx/portable.cuh"

// Describes rows of 128 swizzled bytes, in groups of 8 that start group_bytes apart. Adding n moves it by 16n bytes.
INLINE uint64_t operand_at(uint32_t address, uint32_t group_bytes) {
    return uint64_t(1) << 62 | uint64_t(group_bytes >> 4) << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
}

// The operand that lies a multiple of 16 bytes further on. Shared memory is small, so the sum needs no carry.
INLINE uint64_t advance(uint64_t operand, uint32_t bytes) { return operand >> 32 << 32 | uint32_t(operand) + bytes / 16; }

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending> INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }
// Keeps the compiler from moving the making or the use of an operand across wgmma_begin or a wait.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory"); }
// Zeroes two sums with one instruction, and pins them.
INLINE void clear_two(float* d) { asm volatile("mov.b64 {%0, %1}, 0;" : "=f"(d[0]), "=f"(d[1])::"memory"); }

// d += a·bᵀ for a 64×16 a and a kColumns×16 b in shared memory. Each warp of the
// warpgroup gets 16 rows, laid out as mma gives them, 8 columns after the other.
template <Type kType, int kColumns> INLINE void wgmma(float* d, uint64_t a, uint64_t b);
// The same with a in registers, which must keep their values until the instruction is complete.
// In E4M3, a and b have 32 columns.
template <Type kType, int kColumns> INLINE void wgmma(float* d, uint4 a, uint64_t b);

// The instruction lists every register, so each width extends the lists of the one before it.
#define WG_EIGHT(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3]), "+f"(d[n + 4]), "+f"(d[n + 5]), "+f"(d[n + 6]), "+f"(d[n + 7])
#define WG_SUMS_16 WG_EIGHT(0)
#define WG_SUMS_32 WG_SUMS_16, WG_EIGHT(8)
#define WG_SUMS_48 WG_SUMS_32, WG_EIGHT(16)
#define WG_SUMS_64 WG_SUMS_48, WG_EIGHT(24)
#define WG_SUMS_80 WG_SUMS_64, WG_EIGHT(32)
#define WG_SUMS_96 WG_SUMS_80, WG_EIGHT(40)
#define WG_SUMS_112 WG_SUMS_96, WG_EIGHT(48)
#define WG_SUMS_128 WG_SUMS_112, WG_EIGHT(56)
#define WG_SUMS_144 WG_SUMS_128, WG_EIGHT(64)
#define WG_SUMS_160 WG_SUMS_144, WG_EIGHT(72)
#define WG_FOUR(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define WG_SUMS_88 WG_SUMS_80, WG_FOUR(40)
#define WG_SUMS_104 WG_SUMS_96, WG_FOUR(48)
#define WG_SUMS_120 WG_SUMS_112, WG_FOUR(56)
#define WG_SUMS_136 WG_SUMS_128, WG_FOUR(64)
#define WG_SUMS_152 WG_SUMS_144, WG_FOUR(72)
#define WG_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define WG_NAMES_32 WG_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define WG_NAMES_48 WG_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WG_NAMES_64 WG_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WG_NAMES_80 WG_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WG_NAMES_96 WG_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WG_NAMES_112 WG_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define WG_NAMES_128 WG_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define WG_NAMES_144 WG_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define WG_NAMES_160 WG_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define WG_NAMES_88 WG_NAMES_80 ",%40,%41,%42,%43"
#define WG_NAMES_104 WG_NAMES_96 ",%48,%49,%50,%51"
#define WG_NAMES_120 WG_NAMES_112 ",%56,%57,%58,%59"
#define WG_NAMES_136 WG_NAMES_128 ",%64,%65,%66,%67"
#define WG_NAMES_152 WG_NAMES_144 ",%72,%73,%74,%75"
#define WG(kType, n, A, kind, operands, flags, ...)                                                              \
    template <> INLINE void wgmma<kType, n>(float* d, A a, uint64_t b) {                                         \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n kind " {" WG_NAMES_##n "}, " operands ", " flags ";" \
                     : WG_SUMS_##n                                                                               \
                     : "l"(b), __VA_ARGS__);                                                                     \
    }
#define WG_A "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w)
// After the width come the numbers of the five operands that follow its sums.
#define WG_WIDTH(n, b0, a0, a1, a2, a3)                                                                          \
    WG(kBF16, n, uint64_t, "k16.f32.bf16.bf16", "%" #a0 ", %" #b0, "1, 1, 1, 0, 0", "l"(a))                      \
    WG(kF16, n, uint64_t, "k16.f32.f16.f16", "%" #a0 ", %" #b0, "1, 1, 1, 0, 0", "l"(a))                         \
    WG(kBF16, n, uint4, "k16.f32.bf16.bf16", "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b0, "1, 1, 1, 0", WG_A) \
    WG(kE4M3, n, uint4, "k32.f32.e4m3.e4m3", "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b0, "1, 1, 1", WG_A)
WG_WIDTH(16, 8, 9, 10, 11, 12)
WG_WIDTH(32, 16, 17, 18, 19, 20)
WG_WIDTH(48, 24, 25, 26, 27, 28)
WG_WIDTH(64, 32, 33, 34, 35, 36)
WG_WIDTH(80, 40, 41, 42, 43, 44)
WG_WIDTH(88, 44, 45, 46, 47, 48)
WG_WIDTH(96, 48, 49, 50, 51, 52)
WG_WIDTH(104, 52, 53, 54, 55, 56)
WG_WIDTH(112, 56, 57, 58, 59, 60)
WG_WIDTH(120, 60, 61, 62, 63, 64)
WG_WIDTH(128, 64, 65, 66, 67, 68)
WG_WIDTH(136, 68, 69, 70, 71, 72)
WG_WIDTH(144, 72, 73, 74, 75, 76)
WG_WIDTH(152, 76, 77, 78, 79, 80)
WG_WIDTH(160, 80, 81, 82, 83, 84)
