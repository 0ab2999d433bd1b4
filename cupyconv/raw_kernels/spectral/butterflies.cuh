// Small discrete Fourier transforms in registers, and the twiddle factors that join them.
#pragma once
#include "spectral/notes.cuh"

using Point = Complex<Real>;

template <int N>
constexpr double quarter_turn_term = quarter_turn_term<N - 1> * 1.5707963267948966 / N;
template <>
constexpr double quarter_turn_term<0> = 1;

// Every other term of the series of exp(i pi x / 2), from power N on.
template <int N, class T>
DEVICE constexpr T series(T square) {
  constexpr T TERM = quarter_turn_term<N>;
  if constexpr (N >= (sizeof(T) == 4 ? 9 : 16)) return TERM;
  else return TERM - square * series<N + 2>(square);
}

// exp(-2 pi i turn / TURNS), for turn > -TURNS / 8. SMALL promises turn < TURNS / 8.
// The angle is reduced in integers, which is exact and quicker than sincospi or a table.
template <class T, u32 TURNS, bool SMALL = false>
DEVICE constexpr Point root(int turn) {
  static_assert(TURNS % 4 == 0);
  u32 quarter = SMALL ? 0 : u32(turn + TURNS / 8) / (TURNS / 4);
  T x = T(int(turn - quarter * (TURNS / 4))) * T(4.0 / TURNS);
  Real cosine = series<0>(x * x), sine = x * series<1>(x * x);
  Point first = quarter & 1 ? Point{-sine, -cosine} : Point{cosine, -sine};
  return quarter & 2 ? Point{-first.re, -first.im} : first;
}

// at[j][k] = exp(-2 pi i j (k - SHIFTED / 4) / TURNS)
template <int JS, int KS, int TURNS, bool SHIFTED = false>
struct Roots {
  Point at[JS][KS] = {};
  DEVICE constexpr Roots() {
    for (int j = 0; j < JS; ++j)
      for (int k = 0; k < KS; ++k)
        at[j][k] = root<double, 4 * TURNS>(4 * TURNS + j * (4 * k - SHIFTED));
  }
};

DEVICE Point operator-(Point a, Point b) { return {a.re - b.re, a.im - b.im}; }
DEVICE Point times_minus_i(Point a) { return {a.im, -a.re}; }

DEVICE constexpr int least_factor(int n, int from = 2) {
  return n % from ? least_factor(n, from + 1) : from;
}
DEVICE constexpr int power_within(int n, int prime) {
  return n % prime ? 1 : prime * power_within(n / prime, prime);
}

template <int N>
DEVICE void dft(Point (&v)[N]);

template <int N>
DEVICE void dft_of_odd_prime(Point (&v)[N]) {
  constexpr Roots<N / 2 + 1, N / 2 + 1, N> roots;
  Point first = v[0], sums[N / 2 + 1], differences[N / 2 + 1];
#pragma unroll
  for (int j = 1; j <= N / 2; ++j)
    sums[j] = v[j] + v[N - j], differences[j] = v[j] - v[N - j], v[0] = v[0] + sums[j];
#pragma unroll
  for (int k = 1; k <= N / 2; ++k) {
    Point even = first + sums[1] * roots.at[1][k].re, odd = differences[1] * roots.at[1][k].im;
#pragma unroll
    for (int j = 2; j <= N / 2; ++j)
      even = even + sums[j] * roots.at[j][k].re, odd = odd + differences[j] * roots.at[j][k].im;
    v[k] = even - times_minus_i(odd), v[N - k] = even + times_minus_i(odd);
  }
}

// A transforms of length B, then B of length A. Coprime lengths need no twiddles between them.
template <int A, int B, bool COPRIME>
DEVICE void dft_of_product(Point (&v)[A * B]) {
  constexpr int N = A * B;
  constexpr Roots<A, B, N> roots;
  Point rows[A][B];
#pragma unroll
  for (int a = 0; a < A; ++a) {
#pragma unroll
    for (int b = 0; b < B; ++b) rows[a][b] = v[(a * (COPRIME ? B : 1) + b * A) % N];
    dft(rows[a]);
  }
#pragma unroll
  for (int b = 0; b < B; ++b) {
    Point column[A];
#pragma unroll
    for (int a = 0; a < A; ++a) column[a] = rows[a][b];
    if (A == 2 && !COPRIME && 4 * b % N) {  // six multiply-adds, where the plain way takes eight
      Point top = column[0], bottom = column[1], twiddle = roots.at[1][b];
      column[0] = top + bottom * twiddle.re - times_minus_i(bottom) * twiddle.im;
      column[1] = {fma(top.re, Real(2), -column[0].re), fma(top.im, Real(2), -column[0].im)};
    } else {
#pragma unroll
      for (int a = 1; a < A && b > 0 && !COPRIME; ++a)
        column[a] = A == 2 ? times_minus_i(column[a]) : column[a] * roots.at[a][b];
      dft(column);
    }
#pragma unroll
    for (int a = 0; a < A; ++a) v[b + a * B] = column[COPRIME ? (b + a * B) % A : a];
  }
}

template <int N>
DEVICE void dft(Point (&v)[N]) {
  constexpr int PRIME = least_factor(N), POWER = power_within(N, PRIME);
  if constexpr (N == 2) {
    Point first = v[0];
    v[0] = first + v[1], v[1] = first - v[1];
  } else if constexpr (N == PRIME) {
    dft_of_odd_prime(v);
  } else if constexpr (N == POWER) {
    dft_of_product<PRIME, N / PRIME, false>(v);
  } else {
    dft_of_product<POWER, N / POWER, true>(v);
  }
}

// One digit of a longer transform. Its earlier digits have given frequency `k` of EARLIER.
// SHIFTED moves all frequencies by a quarter of a step; see transform.cu.
template <int N, int EARLIER, bool SHIFTED>
struct Butterfly {
  static constexpr bool TWIDDLED = EARLIER > 1 || SHIFTED;
  Point twiddles[N];

  DEVICE explicit Butterfly(u32 k) {
    if constexpr (EARLIER == 1) {
      constexpr Roots<N, 1, N, SHIFTED> roots;
#pragma unroll
      for (int j = 1; j < N; ++j) twiddles[j] = roots.at[j][0];
    } else {
      // Powers of a single root would multiply its rounding error by up to N, which only float64
      // can afford.
      constexpr u32 TURNS = 4 * N * EARLIER;
      int turn = 4 * k - SHIFTED;
      twiddles[1] = root<Real, TURNS, (N >= 8)>(turn);
#pragma unroll
      for (int j = 2; j < N; ++j) {
        int rest = j < 4 ? 1 : j % 4 ? j % 4 : j > 4 ? 4 : 2;
        if (j == 4 && sizeof(Real) == 4) twiddles[j] = root<Real, TURNS>(4 * turn);
        else twiddles[j] = twiddles[j - rest] * twiddles[rest];
      }
    }
  }

  DEVICE void forward(Point (&v)[N]) const {
#pragma unroll
    for (int j = 1; j < N && TWIDDLED; ++j) v[j] = v[j] * twiddles[j];
    dft(v);
  }

  // The inverse, times N.
  DEVICE void backward(Point (&v)[N]) const {
#pragma unroll
    for (int j = 0; j < N; ++j) v[j] = {v[j].im, v[j].re};
    dft(v);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      v[j] = {v[j].im, v[j].re};
      if (j > 0 && TWIDDLED) v[j] = v[j] * conjugate_if<true>(twiddles[j]);
    }
  }
};
