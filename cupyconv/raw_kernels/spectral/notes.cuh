// A transform would spread NaN and infinity over a whole tile, and its sums may overflow or flush
// where the plain sum does not. So a block that reads an operand stores non-finite values as zero,
// and leaves a note: the highest exponent among the others, and SPOILT if there were any.
// level.cu merges these into one note for each bundle; those come first in the array of notes.
#pragma once
#include "geometry.cuh"
#include "output.cuh"

using Real = RealOf<Value>;

#define NOTE_ARRAYS u32 *x_notes, u32 *w_notes,
#define NOTED_KERNEL(name, ...) KERNEL_WITH(name, NOTE_ARRAYS, __VA_ARGS__)

constexpr u32 NONFINITE = sizeof(Real) == 4 ? 0xff : 0x7ff, SPOILT = 1 << 16;
constexpr u32 EXPONENT_OF_ONE = NONFINITE / 2;
// With both peaks within 2^+-BAND, the product of two spectra, summed over any number of terms
// that fits in memory and transformed back, stays far inside the normal range.
constexpr int BAND = sizeof(Real) == 4 ? 28 : 400;

DEVICE u32 exponent_of(float value) { return __float_as_uint(value) >> 23 & 0xff; }
DEVICE u32 exponent_of(double value) { return __double2hiint(value) >> 20 & 0x7ff; }
template <class R>
DEVICE u32 exponent_of(Complex<R> value) {
  return larger(exponent_of(value.re), exponent_of(value.im));
}

DEVICE u32 merged(u32 a, u32 b) { return larger(a % SPOILT, b % SPOILT) | ((a | b) & SPOILT); }

// The value to transform in place of this one, which is added to the note.
DEVICE Value noted(Value value, u32& note) {
  u32 exponent = exponent_of(value);
  note = merged(note, exponent == NONFINITE ? SPOILT : exponent);
  return exponent == NONFINITE ? Value{} : value;
}

// Merges the notes of all threads. A block calls it once.
DEVICE u32 merged_in_block(u32 note) {
  __shared__ u32 exponent;
  if (threadIdx.x == 0) exponent = 0;
  __syncthreads();
  atomicMax(&exponent, note % SPOILT);
  u32 spoilt = __syncthreads_or(note & SPOILT) ? SPOILT : 0;
  return exponent | spoilt;
}

// The power of two that tiles with this note are divided by.
DEVICE int excess_of(u32 note) {
  int power = int(note % SPOILT) - int(EXPONENT_OF_ONE);
  return note % SPOILT ? power - smaller(larger(power, -BAND), BAND) : 0;
}

// `power` has to be within the normal range, as any one excess is.
DEVICE Real two_to(int power) {
  if constexpr (sizeof(Real) == 4) return __uint_as_float((power + EXPONENT_OF_ONE) << 23);
  else return __hiloint2double((power + EXPONENT_OF_ONE) << 20, 0);
}

// `power` may be the sum or the difference of two excesses.
template <class T>
DEVICE T times_power_of_two(T value, int power) {
  return value * two_to(power / 2) * two_to(power - power / 2);
}
