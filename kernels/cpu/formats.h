// Lists the weight formats. EACH_FORMAT(X) expands to X(name) for each one's `Format`.
#pragma once
#include "cpu/quant/bf16.h"
#include "cpu/quant/f16.h"
#include "cpu/quant/f32.h"
#include "cpu/quant/f8_e4m3.h"
#include "cpu/quant/iq1_m.h"
#include "cpu/quant/iq1_s.h"
#include "cpu/quant/iq2_s.h"
#include "cpu/quant/iq2_xs.h"
#include "cpu/quant/iq2_xxs.h"
#include "cpu/quant/iq3_s.h"
#include "cpu/quant/iq3_xxs.h"
#include "cpu/quant/iq4_nl.h"
#include "cpu/quant/iq4_xs.h"
#include "cpu/quant/mxfp4.h"
#include "cpu/quant/nvfp4.h"
#include "cpu/quant/q1_0.h"
#include "cpu/quant/q2_0.h"
#include "cpu/quant/q2_k.h"
#include "cpu/quant/q3_k.h"
#include "cpu/quant/q4_0.h"
#include "cpu/quant/q4_1.h"
#include "cpu/quant/q4_k.h"
#include "cpu/quant/q5_0.h"
#include "cpu/quant/q5_1.h"
#include "cpu/quant/q5_k.h"
#include "cpu/quant/q6_k.h"
#include "cpu/quant/q8_0.h"
#include "cpu/quant/tq1_0.h"
#include "cpu/quant/tq2_0.h"

// clang-format off
#define EACH_FORMAT(X) \
    X(F32) X(F16) X(BF16) X(F8_E4M3) \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) \
    X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) \
    X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) \
    X(MXFP4) X(NVFP4) X(TQ1_0) X(TQ2_0) X(Q1_0) X(Q2_0)
// clang-format on
