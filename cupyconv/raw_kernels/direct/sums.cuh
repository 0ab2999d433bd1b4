// N sums on two levels, because equal terms round the same way every time: after CHAIN steps the
// `fresh` sums move into totals. A CHAIN of 0 is a sum too short to need that.
#pragma once
#include "../numbers.cuh"

template <class T, int N, class Total = T>
struct Sums {
  T fresh[N] = {};
  Total total[CHAIN ? N : 1] = {};
  int steps = 0;

  // Starts sum i again, from a bias.
  DEVICE void start(int i, T bias) {
    steps = 0;
    if constexpr (CHAIN > 0) total[i] = convert<Total>(bias), fresh[i] = T{};
    else fresh[i] = bias;
  }

  DEVICE void end_step() {
    if constexpr (CHAIN > 0) {
      if (CHAIN > 1 && ++steps < CHAIN) return;
      steps = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] = total[i] + convert<Total>(fresh[i]), fresh[i] = T{};
    }
  }

  DEVICE T operator[](int i) const {
    if constexpr (CHAIN > 1) return convert<T>(total[i] + convert<Total>(fresh[i]));
    else return CHAIN ? convert<T>(total[i]) : fresh[i];
  }
};
