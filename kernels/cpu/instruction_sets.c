// Reads the processor's features from CPUID. A feature is usable only if the operating system also
// saves its registers on a context switch, which the register XCR0 tells.
#include "cpu/instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>

#define BASIC_LEAF 1u
#define STRUCTURED_LEAF 7u
#define EXTENDED_LEAF 0x80000001u

// These are the bits of XCR0.
#define SAVES_XMM (1u << 1)
#define SAVES_YMM (1u << 2)
#define SAVES_MASKS (1u << 5)
#define SAVES_ZMM_UPPER_HALVES (1u << 6)
#define SAVES_ZMM_16_TO_31 (1u << 7)

struct Leaf {
    unsigned eax, ebx, ecx, edx;
};

// A leaf that the processor lacks reads as zeros.
static struct Leaf read_leaf(unsigned number) {
    struct Leaf leaf = {0};
    __get_cpuid_count(number, 0, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
    return leaf;
}

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static bool system_saves(unsigned registers) {
    if (!has_all(read_leaf(BASIC_LEAF).ecx, bit_OSXSAVE)) {
        return false;  // XGETBV would fault.
    }
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return has_all(low, registers);
}

bool can_run_avx2(void) {
    const unsigned level_2 =
        bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B;
    const unsigned level_3 = bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_XSAVE;
    return has_all(read_leaf(BASIC_LEAF).ecx, level_2 | level_3) &&
           has_all(read_leaf(STRUCTURED_LEAF).ebx, bit_AVX2 | bit_BMI | bit_BMI2) &&
           has_all(read_leaf(EXTENDED_LEAF).ecx, bit_LAHF_LM | bit_LZCNT) &&
           system_saves(SAVES_XMM | SAVES_YMM);
}

bool can_run_avx512(void) {
    const unsigned level_4 =
        bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL;
    const struct Leaf features = read_leaf(STRUCTURED_LEAF);
    return can_run_avx2() && has_all(features.ebx, level_4) &&
           has_all(features.ecx, bit_AVX512VNNI | bit_AVX512VBMI) &&
           system_saves(SAVES_MASKS | SAVES_ZMM_UPPER_HALVES | SAVES_ZMM_16_TO_31);
}

#else

bool can_run_avx2(void) {
    return false;
}

bool can_run_avx512(void) {
    return false;
}

#endif
