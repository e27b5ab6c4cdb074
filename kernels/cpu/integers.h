// Small helpers on integers, for all of the C library.
#pragma once

static inline int min_int(int a, int b) {
    return a < b ? a : b;
}

static inline int max_int(int a, int b) {
    return a > b ? a : b;
}

static inline int ceil_div(int a, int b) {
    return (a + b - 1) / b;
}
