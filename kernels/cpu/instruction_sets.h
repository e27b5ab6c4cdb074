// Tells which builds of the library this processor and its operating system can run.
//
// Ask the portable build, since the compiler may use any instruction of its set in the others.
#pragma once
#include <stdbool.h>

// Returns whether all of x86-64-v3 is there, which has AVX2, FMA and F16C.
bool can_run_avx2(void);

// Returns whether all of x86-64-v4 is there, with VNNI and VBMI.
bool can_run_avx512(void);
