// How every kernel is called, and how it writes: y = alpha * (sum + bias) + beta * y.
// Compiled in: the element types X, W, Bias and Y, and Value, the type that sums run in.
#pragma once
#include "numbers.cuh"

using X = X_TYPE;
using W = W_TYPE;
using Bias = BIAS_TYPE;
using Y = Y_TYPE;
using Value = VALUE_TYPE;

struct Scalars {
  alignas(16) Value alpha, beta;
};

// `Params` is the kernel's own record, and begins with its Scalars. It is one argument because each
// costs the host time. The assertion catches Python and CUDA drifting apart.
#define KERNEL(name, ...) KERNEL_WITH(name, , __VA_ARGS__)
#define KERNEL_WITH(name, more_arrays, ...)                                                 \
  static_assert(sizeof(Params) == sizeof(Scalars) + 8 * PARAM_WORDS);                       \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__)                                 \
      name(const X* __restrict__ x, const W* __restrict__ w, const Bias* __restrict__ bias, \
           more_arrays Y* __restrict__ y, const __grid_constant__ Params p)

DEVICE Value bias_at(const Bias* bias, i64 offset) {
  return bias ? convert<Value>(bias[offset]) : Value{};
}

// A complex 1 times infinity has a NaN part, so a factor of 1 is left out.
DEVICE Value scaled(Value factor, Value value) {
  return !is_complex<Value> || factor != Value{1} ? factor * value : value;
}

// With beta = 0 the old contents may be NaN, and must not be read.
DEVICE bool keeps_old(const Scalars& scalars) { return scalars.beta != Value{}; }

template <bool KEEPS_OLD>
DEVICE Y blend(Value biased_sum, Y old, const Scalars& scalars) {
  Value value = scaled(scalars.alpha, biased_sum);
  if (KEEPS_OLD) value = value + scaled(scalars.beta, convert<Value>(old));
  return convert<Y>(value);
}

template <class T>  // so that a kernel whose y is no result need not compile it
DEVICE void write(T* to, Value biased_sum, const Scalars& scalars) {
  *to = keeps_old(scalars) ? blend<true>(biased_sum, *to, scalars)
                           : blend<false>(biased_sum, {}, scalars);
}
