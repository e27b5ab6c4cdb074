// The interface of a weight format, and the bit tricks that formats share.
//
// Each header in quant/ derives from `Format` and decodes a run, which is 32 consecutive values of
// a row. Its `decode(block, run)` gets the run's index within the block. Matvec, matmul and
// dequantisation are templates over that.
//
// A tensor starts on a 16-byte boundary, and reads may pass its end by up to 32 bytes.
#pragma once
#include "common.cuh"

constexpr int RUN_VALUES = 32;

// A decoded run. Value i is scale[i / 16] * (byte i of q - ZERO) + offset[i / 16].
struct Run {
    u32 q[8];
    float scale[2];
    float offset[2];
};

// The base of all formats. A format overrides the constants in which it differs.
template <int BLOCK_VALUES, int BLOCK_BYTES>
struct Format {
    static constexpr int VALUES = BLOCK_VALUES;
    static constexpr int BYTES = BLOCK_BYTES;
    // The zero point of the bytes of `Run::q`.
    static constexpr int ZERO = 0;
    // Whether those bytes may be negative. If not, they are below 128.
    static constexpr bool SIGNED = false;
    // Whether each 16 values have their own scale. If not, only scale[0] and offset[0] are set.
    static constexpr bool TWO_SCALES = false;
    // Whether `Run::offset` is set.
    static constexpr bool HAS_OFFSET = false;
    // Whether the format has `to_floats(block, values)` in place of `decode(block, run)`.
    static constexpr bool IS_FLOAT = false;
    // The size of the codebook (ggml's "grid"), which `codebook_source()` returns.
    static constexpr int CODEBOOK_WORDS = 0;

    // Loads N words, as widely as their alignment allows. Their offset within the block must be a
    // multiple of ALIGN.
    template <int N, int ALIGN = 16>
    static __forceinline__ void load(u32* words, const u8* source) {
        // This is the largest power of two that divides both the block's size and the offset.
        constexpr int KNOWN_ALIGN = (BYTES | ALIGN) & -(BYTES | ALIGN);
        if constexpr (KNOWN_ALIGN >= 16 && N % 4 == 0) {
            #pragma unroll
            for (int i = 0; i < N; i += 4) {
                const uint4 loaded = ((const uint4*)source)[i / 4];
                words[i] = loaded.x;
                words[i + 1] = loaded.y;
                words[i + 2] = loaded.z;
                words[i + 3] = loaded.w;
            }
        } else if constexpr (KNOWN_ALIGN >= 8 && N % 2 == 0) {
            #pragma unroll
            for (int i = 0; i < N; i += 2) {
                const uint2 loaded = ((const uint2*)source)[i / 2];
                words[i] = loaded.x;
                words[i + 1] = loaded.y;
            }
        } else if constexpr (KNOWN_ALIGN >= 4) {
            #pragma unroll
            for (int i = 0; i < N; i++) {
                words[i] = ((const u32*)source)[i];
            }
        } else {
            const u32 misalignment = (u32)(size_t)source & 3;
            const u32* aligned = (const u32*)(source - misalignment);
            #pragma unroll
            for (int i = 0; i < N; i++) {
                words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * misalignment);
            }
        }
    }
};

__forceinline__ u32 load_u16(const u8* source) {
    return *(const u16*)source;
}

__forceinline__ float load_f16(const u8* source) {
    return f16_to_f32(load_u16(source));
}

__forceinline__ u32 byte_of(u32 word, int i) {
    return (word >> (8 * i)) & 255;
}

// Moves bit i of the low four bits to bit 0 of byte i.
__forceinline__ u32 spread_bits(u32 bits) {
    return ((bits & 15) * 0x00204081u) & 0x01010101u;
}

// Unpacks 16 bytes whose low nibbles are values 0-15 and whose high nibbles are values 16-31.
__forceinline__ void split_nibbles(u32 (&q)[8], const u32* words) {
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        q[i] = words[i] & 0x0f0f0f0fu;
        q[i + 4] = (words[i] >> 4) & 0x0f0f0f0fu;
    }
}

// Maps the eight nibbles of a word through a table of 16 bytes. The four low nibbles give the bytes
// of `from_low`, and the four high nibbles those of `from_high`.
__forceinline__ void look_up_nibbles(u32 word, uint4 table, u32& from_low, u32& from_high) {
    // __byte_perm indexes only eight bytes. So three bits of a nibble index both halves of the
    // table, and the fourth chooses between the two results.
    const u32 indices = word & 0x77777777u;
    const u32 choices = 0x32103210u | ((word >> 1) & 0x44444444u);
    u32 found[2];
    #pragma unroll
    for (int i = 0; i < 2; i++) {
        const u32 lower = __byte_perm(table.x, table.y, indices >> (16 * i));
        const u32 upper = __byte_perm(table.z, table.w, indices >> (16 * i));
        found[i] = __byte_perm(lower, upper, choices >> (16 * i));
    }
    from_low = __byte_perm(found[0], found[1], 0x6420);
    from_high = __byte_perm(found[0], found[1], 0x7531);
}

// Negates the bytes that the low four bits of `signs` select. No byte may be zero.
__forceinline__ u32 negate_bytes(u32 word, u32 signs) {
    const u32 ones = spread_bits(signs);
    return (word ^ (ones * 255)) + ones;
}

// Extends seven sign bits with an eighth, which makes the number of minus signs even.
__forceinline__ u32 with_parity(u32 signs) {
    const u32 seven = signs & 127;
    return seven | (__popc(seven) << 7);
}

// Returns the block's copy of a codebook. It is read at random, so it lives in shared memory.
template <class Q>
__forceinline__ u32* codebook() {
    __shared__ __align__(8) u32 words[Q::CODEBOOK_WORDS];
    return words;
}

// Fills that copy, if the format has a codebook. A block-wide barrier must follow.
template <class Q>
__forceinline__ void load_codebook() {
    if constexpr (Q::CODEBOOK_WORDS > 0) {
        for (int i = threadIdx.x; i < Q::CODEBOOK_WORDS; i += THREADS) {
            codebook<Q>()[i] = Q::codebook_source()[i];
        }
    }
}

// Writes the eight values of a codebook entry, with their signs, to q[0] and q[1].
template <class Q>
__forceinline__ void decode_signed_entry(u32* q, u32 index, u32 signs) {
    const uint2 entry = ((const uint2*)codebook<Q>())[index];
    q[0] = negate_bytes(entry.x, signs);
    q[1] = negate_bytes(entry.y, signs >> 4);
}

template <class Q>
constexpr int bytes_of(int values) {
    return values / Q::VALUES * Q::BYTES;
}

template <class Q>
constexpr int BLOCK_RUNS = Q::VALUES / RUN_VALUES;

// Returns the block that holds a run. From here on, `run` counts from the start of the row.
template <class Q>
__forceinline__ const u8* block_of(const u8* row, u32 run) {
    return row + run / BLOCK_RUNS<Q> * Q::BYTES;
}

template <class Q>
__forceinline__ Run decode_run(const u8* row, u32 run) {
    return Q::decode(block_of<Q>(row, run), run % BLOCK_RUNS<Q>);
}

// Dequantises a run to floats.
template <class Q>
__forceinline__ void dequantize_run(float (&values)[RUN_VALUES], const u8* row, u32 run) {
    if constexpr (Q::IS_FLOAT) {
        Q::to_floats(block_of<Q>(row, run), values);
    } else {
        const Run decoded = decode_run<Q>(row, run);
        // An unsigned byte placed under 0x4b0000 reads as the float 2^23 + byte, which saves a
        // conversion. Flipping the top bit of a signed byte adds 128 and makes it unsigned.
        constexpr u32 SIGN_FLIP = Q::SIGNED ? 0x80808080u : 0;
        constexpr float BIAS = 8388608.f + Q::ZERO + (Q::SIGNED ? 128 : 0);
        #pragma unroll
        for (int i = 0; i < RUN_VALUES; i++) {
            const int half = Q::TWO_SCALES ? i / 16 : 0;
            const u32 biased =
                __byte_perm(decoded.q[i / 4] ^ SIGN_FLIP, 0x4b000000u, 0x7440 + i % 4);
            const float q = __uint_as_float(biased) - BIAS;
            if (Q::HAS_OFFSET) {
                values[i] = fmaf(decoded.scale[half], q, decoded.offset[half]);
            } else {
                values[i] = decoded.scale[half] * q;
            }
        }
    }
}

// Dequantises a run to FP16 pairs.
template <class Q>
__forceinline__ void dequantize_run_f16(u32 (&pairs)[16], const u8* row, u32 run) {
    if constexpr (Q::IS_FLOAT) {
        float values[RUN_VALUES];
        Q::to_floats(block_of<Q>(row, run), values);
        #pragma unroll
        for (int i = 0; i < 16; i++) {
            pairs[i] = pack_f16x2(values[2 * i], values[2 * i + 1]);
        }
    } else {
        const Run decoded = decode_run<Q>(row, run);
        // An unsigned byte placed under 0x64 reads as the FP16 value 1024 + byte.
        constexpr u32 SIGN_FLIP = Q::SIGNED ? 0x80808080u : 0;
        constexpr u32 BIAS = (0x6400u + Q::ZERO + (Q::SIGNED ? 128 : 0)) * 0x10001u;
        #pragma unroll
        for (int i = 0; i < 16; i++) {
            const int half = Q::TWO_SCALES ? i / 8 : 0;
            const u32 selector = i % 2 ? 0x4342 : 0x4140;
            const u32 biased = __byte_perm(decoded.q[i / 2] ^ SIGN_FLIP, 0x64646464u, selector);
            const u32 q = sub_f16x2(biased, BIAS);
            const u32 scale = pack_f16x2(decoded.scale[half], decoded.scale[half]);
            const u32 offset =
                Q::HAS_OFFSET ? pack_f16x2(decoded.offset[half], decoded.offset[half]) : 0;
            pairs[i] = fma_f16x2(q, scale, offset);
        }
    }
}
