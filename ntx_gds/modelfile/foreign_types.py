"""Names the tensor types of old versions and forks of llama.cpp, for the refusal of a file."""

_RETIRED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}
# Other programs have used these retired numbers again.
_REUSED_TYPES = {4: "Ollama's early layout of MXFP4", 36: "BitNet's I2_S"}
# These are ik_llama.cpp's types for weights, at 004dbb5. An _R type interleaves rows for CPUs.
_IK_TYPES = {
    133: "Q6_0",
    134: "IQ1_BN",
    135: "IQ2_BN",
    137: "IQ2_K",
    138: "IQ3_K",
    139: "IQ4_K",
    140: "IQ5_K",
    141: "IQ6_K",
    142: "PQ2_0",
    143: "PTQ1_0",
    144: "IQ4_KS",
    145: "IQ2_KS",
    146: "IQ4_KSS",
    151: "Q8_KV",
    152: "IQ5_KS",
    153: "IQ2_KT",
    154: "IQ3_KT",
    155: "IQ4_KT",
    156: "IQ3_KS",
    157: "IQ2_KL",
    158: "IQ1_KT",
    159: "Q1_0_G128_R8",
    160: "PQ2_0_R8",
    161: "PTQ1_0_R8",
    162: "TQK6",
    163: "TQK7",
    164: "TQ2_T",
    165: "TQP5",
    166: "TQP6",
    167: "TQP7",
    168: "NVFP4_KS",
    202: "Q4_0_R8",
    206: "Q5_0_R4",
    208: "Q8_0_R8",
    210: "Q2_K_R4",
    211: "Q3_K_R4",
    212: "Q4_K_R4",
    213: "Q5_K_R4",
    214: "Q6_K_R4",
    216: "IQ2_XXS_R4",
    217: "IQ2_XS_R4",
    218: "IQ3_XXS_R4",
    219: "IQ1_S_R4",
    220: "IQ4_NL_R4",
    221: "IQ3_S_R4",
    222: "IQ2_S_R4",
    223: "IQ4_XS_R8",
    229: "IQ1_M_R4",
    230: "BF16_R16",
    233: "Q6_0_R4",
    335: "IQ2_BN_R4",
    337: "IQ2_K_R4",
    338: "IQ3_K_R4",
    339: "IQ4_K_R4",
    340: "IQ5_K_R4",
    344: "IQ4_KS_R4",
    345: "IQ4_KS_R16",
    346: "IQ3_KS_R16",
    347: "IQ5_KS_R16",
    352: "IQ5_KS_R4",
    353: "MXFP4_R8",
    354: "Q2_0_R8",
    396: "Q8_0_R16",
    397: "Q8_K_R16",
    398: "Q8_KV_R8",
    399: "Q8_K_R8",
}


def describe_foreign_type(number: int) -> str:
    """Returns a phrase that can follow "the tensor has"."""
    if number in _IK_TYPES:
        return f"the type {_IK_TYPES[number]}, which is ik_llama.cpp's and not llama.cpp's"
    if number not in _RETIRED_TYPES:
        return f"an unknown type (number {number}), from a newer llama.cpp or a fork of it"
    retired = f"the type {_RETIRED_TYPES[number]}, which llama.cpp has retired"
    if number in _REUSED_TYPES:
        return f"{retired}, or {_REUSED_TYPES[number]}"
    return retired
