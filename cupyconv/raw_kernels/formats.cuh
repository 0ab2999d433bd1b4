// How each precision feeds the tensor cores. formats.py holds the planner's side.
//
// A *chunk* is the CHANNELS real channels that one mma step sums over. A format turns the chunk at
// one position into PLANES planes of eight 32-bit words, and multiplies fragments of such words.
// LEFT is the operand that gives the product its rows.
// Complex data is real data with twice the channels.
#pragma once
#include "output.cuh"

// Regroups eight words as their low halves, then their high halves. ldmatrix transposes only
// 16-bit cells; given the two halves of a position as adjacent rows, it delivers whole words.
DEVICE void separate_halves(u32 (&words)[8]) {
  u32 halves[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    halves[i] = __byte_perm(words[2 * i], words[2 * i + 1], 0x5410);
    halves[i + 4] = __byte_perm(words[2 * i], words[2 * i + 1], 0x7632);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) words[i] = halves[i];
}

// The m16n8k8 product on ordinary units, for cards whose tensor cores lack the type.
template <class Real>
DEVICE void mma_by_shuffles(Real* d, const Real* a, const Real* b) {
  int row = threadIdx.x & 28, column = threadIdx.x % 4 * 8;
#pragma unroll 1
  for (int k = 0; k < 4; ++k)
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Real top = __shfl_sync(~0u, a[2 * half], row + k),
           bottom = __shfl_sync(~0u, a[2 * half + 1], row + k);
      Real left = __shfl_sync(~0u, b[half], column + k),
           right = __shfl_sync(~0u, b[half], column + 4 + k);
      d[0] += top * left, d[1] += top * right, d[2] += bottom * left, d[3] += bottom * right;
    }
}

// float32 as a TF32 high part and a remainder:  a * b = ah * bh + (al * b + a * bl).
// The bracket needs only bfloat16, and both of its products fit one m16n8k16 instruction.
struct SplitFloat {
  using Operand = float;
  using Sum = float;
  static constexpr int CHANNELS = 8, PLANES = 2;

  static DEVICE bool is_extreme(float magnitude) { return !(magnitude < 0x1p127f); }

  // EXTREME allows for values that is_extreme() objects to.
  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const float (&values)[8], u32 (&words)[2][8]) {
    float whole[8], low[8];
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      whole[c] = values[c];
      words[0][c] = round_to_tf32(values[c]);
      // Rounding up could overflow, so the largest values are cut instead. NaN and infinity go
      // through the high product alone, and so act exactly as in the plain sum.
      if (EXTREME && isfinite(values[c]) && is_extreme(fabsf(values[c]))) {
        words[0][c] = __float_as_uint(values[c]) & 0xffffe000;
        whole[c] = __uint_as_float(words[0][c] & 0xffff0000);
      }
      low[c] = subtract_unflushed(values[c], __uint_as_float(words[0][c]));
      if (EXTREME && !isfinite(values[c])) {
        if (values[c] != values[c]) words[0][c] = 0x7fc00000;
        whole[c] = low[c] = 0;
      }
    }
    const float *first = LEFT ? whole : low, *second = LEFT ? low : whole;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float* half = i < 4 ? first : second;
      words[1][i] = TRANSPOSED ? pack_bfloats(half[i % 4 * 2], half[i % 4 * 2 + 1])
                               : pack_bfloats(first[i], second[i]);
    }
    if (TRANSPOSED) separate_halves(words[0]);
  }

  static DEVICE void multiply(float* d, const u32 (&a)[2][4], const u32 (&b)[2][2]) {
    mma_bf16(d, a[1], b[1]);
    mma_tf32(d, a[0], b[0]);
  }
};

// The same split with a TF32 remainder, for finite values well within range. Its three products
// stay accurate even where all terms are equal, as those of a spectrum's peak may be.
struct FineFloat {
  using Operand = float;
  using Sum = float;
  static constexpr int CHANNELS = 8, PLANES = 2;

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const float (&values)[8], u32 (&words)[2][8]) {
    static_assert(!TRANSPOSED && !EXTREME);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      words[0][c] = round_to_tf32(values[c]);
      words[1][c] = __float_as_uint(values[c] - __uint_as_float(words[0][c]));
    }
  }

  static DEVICE void multiply(float* d, const u32 (&a)[2][4], const u32 (&b)[2][2]) {
    mma_tf32(d, a[1], b[0]);
    mma_tf32(d, a[0], b[1]);
    mma_tf32(d, a[0], b[0]);
  }
};

// float32 as two float16, the second for 2^11 times the remainder: three products for 16 channels.
// The values must have been scaled into float16's range; see gemm/window.cuh.
struct TwoHalves {
  using Operand = float;
  using Sum = float;
  static constexpr int CHANNELS = 16, PLANES = 2;
  static constexpr float LOW_SCALE = 0x1p11f;

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const float (&values)[16], u32 (&words)[2][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      u32 high = words[0][i] = pack_halves(values[2 * i], values[2 * i + 1]);
      words[1][i] = pack_halves((values[2 * i] - half_of_word<false>(high)) * LOW_SCALE,
                                (values[2 * i + 1] - half_of_word<true>(high)) * LOW_SCALE);
    }
  }
};

// float32 in one word: rounded to TF32, or whole on a card without TF32.
template <bool TF32>
struct OneWordFloat {
  using Operand = float;
  using Sum = float;
  static constexpr int CHANNELS = 8, PLANES = 1;

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const float (&values)[8], u32 (&words)[1][8]) {
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      if constexpr (TF32) words[0][c] = round_to_tf32(values[c]);
      else words[0][c] = __float_as_uint(values[c]);
    }
    if (TRANSPOSED) separate_halves(words[0]);
  }

  static DEVICE void multiply(float* d, const u32 (&a)[1][4], const u32 (&b)[1][2]) {
    if constexpr (TF32) {
      mma_tf32(d, a[0], b[0]);
    } else {
      float left[4], right[2];
      for (int i = 0; i < 4; ++i) left[i] = __uint_as_float(a[0][i]);
      for (int i = 0; i < 2; ++i) right[i] = __uint_as_float(b[0][i]);
      mma_by_shuffles(d, left, right);
    }
  }
};

// float64 as a plane of low words and a plane of high words.
struct Double {
  using Operand = double;
  using Sum = double;
  static constexpr int CHANNELS = 8, PLANES = 2;

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const double (&values)[8], u32 (&words)[2][8]) {
#pragma unroll
    for (int c = 0; c < 8; ++c)
      words[0][c] = __double2loint(values[c]), words[1][c] = __double2hiint(values[c]);
    if (TRANSPOSED) separate_halves(words[0]), separate_halves(words[1]);
  }

  static DEVICE void multiply(double* d, const u32 (&a)[2][4], const u32 (&b)[2][2]) {
    double left[4], right[2];
    for (int i = 0; i < 4; ++i) left[i] = __hiloint2double(a[1][i], a[0][i]);
    for (int i = 0; i < 2; ++i) right[i] = __hiloint2double(b[1][i], b[0][i]);
    if constexpr (ARCH >= 90) {
      mma_f64(d, left, right);
    } else if constexpr (ARCH >= 80) {
      for (int i = 0; i < 4; ++i) mma_f64_m8k4(d + i % 2 * 2, left[i], right[i / 2]);
    } else {
      mma_by_shuffles(d, left, right);
    }
  }
};

// float16 or bfloat16, two channels a word.
template <class T>
struct SixteenBit {
  using Operand = T;
  using Sum = float;
  static constexpr int CHANNELS = 16, PLANES = 1;

  template <bool LEFT, bool TRANSPOSED, bool EXTREME>
  static DEVICE void encode(const T (&values)[16], u32 (&words)[1][8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[0][i] = values[2 * i].bits | u32(values[2 * i + 1].bits) << 16;
  }

  static DEVICE void multiply(float* d, const u32 (&a)[1][4], const u32 (&b)[1][2]) {
    if constexpr (same<T, Bfloat>) {
      mma_bf16(d, a[0], b[0]);
    } else if constexpr (ARCH >= 80) {
      mma_f16(d, a[0], b[0]);
    } else {
      mma_f16_k8(d, a[0][0], a[0][1], b[0][0]);
      mma_f16_k8(d, a[0][2], a[0][3], b[0][1]);
    }
  }
};

using Format = FORMAT;
using Operand = Format::Operand;
using Sum = Format::Sum;

constexpr int PARTS = is_complex<Value> ? 2 : 1;  // real channels for each channel of the arrays
constexpr int CHUNK = Format::CHANNELS / PARTS;   // channels of the arrays in a chunk

// An encoded chunk is stored as SLICES units of 16 bytes, each one row of an ldmatrix.
struct alignas(16) Unit {
  u32 words[4];
};
constexpr int SLICES = 2 * Format::PLANES;

// Puts one channel of the arrays into a chunk.
template <class T>
DEVICE void set_channel(Operand (&values)[Format::CHANNELS], int channel, T element) {
  if constexpr (PARTS == 2) {
    auto value = convert<Complex<Operand>>(element);
    values[2 * channel] = value.re, values[2 * channel + 1] = value.im;
  } else {
    values[channel] = convert<Operand>(element);
  }
}

using Encoded = u32[Format::PLANES][8];

DEVICE void store_units(const Encoded& words, Unit* to, int slice_pitch) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const u32* from = words[slice / 2] + slice % 2 * 4;
    to[slice * slice_pitch] = {{from[0], from[1], from[2], from[3]}};
  }
}
