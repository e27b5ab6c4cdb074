// What a weight format is. Each header in quant/ derives from Format and decodes a run: 32
// consecutive values of a row. Matvec, matmul and dequantisation are templates over that.
// A tensor starts on a 16-byte boundary, and reads may pass its end by up to 32 bytes.
#pragma once
#include "common.cuh"

// Value i is scale[i / 16] * (byte i of q - ZERO) + offset[i / 16].
struct Run {
    u32 q[8];
    float scale[2];
    float offset[2];
};

template <int BLOCK_VALUES, int BLOCK_BYTES>
struct Format {
    static constexpr int VALUES = BLOCK_VALUES, BYTES = BLOCK_BYTES;
    static constexpr int ZERO = 0;
    static constexpr bool SIGNED = false;  // bytes of q may be negative; else they are below 128
    static constexpr bool SPLIT = false;   // the halves of a run differ in scale; else only scale[0], offset[0] are set
    static constexpr bool OFFSET = false;  // else offset is not set
    static constexpr bool FLOAT = false;   // it has `floats(block, float[32])` in place of `decode(block, run)`
    static constexpr int GRID_WORDS = 0;   // of its code book, which `grid_source()` returns

    // N words from an address that is ALIGN-aligned within the block.
    template <int N, int ALIGN = 16>
    static __forceinline__ void load(u32* words, const u8* p) {
        constexpr int KNOWN = (BYTES | ALIGN) & -(BYTES | ALIGN);
        if constexpr (KNOWN >= 16 && N % 4 == 0) {
            UNROLL for (int i = 0; i < N; i += 4) {
                const uint4 v = ((const uint4*)p)[i / 4];
                words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
            }
        } else if constexpr (KNOWN >= 8 && N % 2 == 0) {
            UNROLL for (int i = 0; i < N; i += 2) {
                const uint2 v = ((const uint2*)p)[i / 2];
                words[i] = v.x, words[i + 1] = v.y;
            }
        } else if constexpr (KNOWN >= 4) {
            UNROLL for (int i = 0; i < N; i++) words[i] = ((const u32*)p)[i];
        } else {
            const u32 skew = (u32)(size_t)p & 3;
            const u32* aligned = (const u32*)(p - skew);
            UNROLL for (int i = 0; i < N; i++) words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
        }
    }
};

__forceinline__ u32 load_u16(const u8* p) { return *(const u16*)p; }
__forceinline__ float load_f16(const u8* p) { return f16_to_f32(load_u16(p)); }
__forceinline__ u32 byte_of(u32 word, int i) { return word >> 8 * i & 255; }

// Bit i of the low four becomes bit 0 of byte i.
__forceinline__ u32 spread_bits(u32 bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }

// Sixteen bytes whose low nibbles are values 0-15 and whose high nibbles are values 16-31.
__forceinline__ void split_nibbles(u32 (&q)[8], const u32* words) {
    UNROLL for (int i = 0; i < 4; i++) q[i] = words[i] & 0x0f0f0f0fu, q[i + 4] = words[i] >> 4 & 0x0f0f0f0fu;
}

// Maps the eight nibbles of a word through a table of 16 bytes.
__forceinline__ void look_up(u32 word, uint4 table, u32& from_low, u32& from_high) {
    const u32 index = word & 0x77777777u, side = 0x32103210u | (word >> 1 & 0x44444444u);
    u32 found[2];
    UNROLL for (int i = 0; i < 2; i++)
        found[i] = __byte_perm(__byte_perm(table.x, table.y, index >> 16 * i),
                               __byte_perm(table.z, table.w, index >> 16 * i), side >> 16 * i);
    from_low = __byte_perm(found[0], found[1], 0x6420);
    from_high = __byte_perm(found[0], found[1], 0x7531);
}

// Negates the bytes, none of them zero, that the low four bits of `signs` select.
__forceinline__ u32 negate_bytes(u32 word, u32 signs) {
    const u32 ones = spread_bits(signs);
    return (word ^ ones * 255) + ones;
}

// Eight signs from seven: the last makes the number of minus signs even.
__forceinline__ u32 with_parity(u32 seven) { return (seven & 127) | __popc(seven & 127) << 7; }

// A code book is read at random, so it lives in shared memory.
template <class Q>
__forceinline__ u32* grid() {
    __shared__ __align__(8) u32 words[Q::GRID_WORDS];
    return words;
}

// A block-wide barrier must follow.
template <class Q>
__forceinline__ void load_codebook() {
    if constexpr (Q::GRID_WORDS > 0)
        for (int i = threadIdx.x; i < Q::GRID_WORDS; i += THREADS) grid<Q>()[i] = Q::grid_source()[i];
}

// Eight values: an entry of a code book with its signs.
template <class Q>
__forceinline__ void signed_entry(u32* q, u32 index, u32 signs) {
    const uint2 entry = ((const uint2*)grid<Q>())[index];
    q[0] = negate_bytes(entry.x, signs), q[1] = negate_bytes(entry.y, signs >> 4);
}

template <class Q> constexpr int bytes_of(int values) { return values / Q::VALUES * Q::BYTES; }

template <class Q>
__forceinline__ const u8* block_of(const u8* row, u32 run) { return row + run / (Q::VALUES / 32) * Q::BYTES; }

template <class Q>
__forceinline__ Run decode_run(const u8* row, u32 run) {
    return Q::decode(block_of<Q>(row, run), run % (Q::VALUES / 32));
}

template <class Q>
__forceinline__ void dequantize_run(float (&v)[32], const u8* row, u32 run) {
    if constexpr (Q::FLOAT) {
        Q::floats(block_of<Q>(row, run), v);
    } else {
        const Run r = decode_run<Q>(row, run);
        constexpr u32 FLIP = Q::SIGNED ? 0x80808080u : 0;
        constexpr float BIAS = 8388608.f + Q::ZERO + (Q::SIGNED ? 128 : 0);  // a byte under 0x4b0000 is 2^23 + byte
        UNROLL for (int i = 0; i < 32; i++) {
            const int h = Q::SPLIT ? i / 16 : 0;
            const float q = __uint_as_float(__byte_perm(r.q[i / 4] ^ FLIP, 0x4b000000u, 0x7440 + i % 4)) - BIAS;
            v[i] = Q::OFFSET ? fmaf(r.scale[h], q, r.offset[h]) : r.scale[h] * q;
        }
    }
}

template <class Q>
__forceinline__ void dequantize_run_f16(u32 (&pairs)[16], const u8* row, u32 run) {
    if constexpr (Q::FLOAT) {
        float v[32];
        Q::floats(block_of<Q>(row, run), v);
        UNROLL for (int i = 0; i < 16; i++) pairs[i] = pack_f16x2(v[2 * i], v[2 * i + 1]);
    } else {
        const Run r = decode_run<Q>(row, run);
        constexpr u32 FLIP = Q::SIGNED ? 0x80808080u : 0;
        constexpr u32 BIAS = (0x6400u + Q::ZERO + (Q::SIGNED ? 128 : 0)) * 0x10001u;  // a byte under 0x64 is 1024 + byte
        UNROLL for (int i = 0; i < 16; i++) {
            const int h = Q::SPLIT ? i / 8 : 0;
            const u32 q = sub_f16x2(__byte_perm(r.q[i / 2] ^ FLIP, 0x64646464u, i % 2 ? 0x4342 : 0x4140), BIAS);
            pairs[i] = fma_f16x2(q, pack_f16x2(r.scale[h], r.scale[h]),
                                  Q::OFFSET ? pack_f16x2(r.offset[h], r.offset[h]) : 0);
        }
    }
}
