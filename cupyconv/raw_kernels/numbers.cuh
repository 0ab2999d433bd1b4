// Element types, conversions between them, and sums that stay accurate at any length.
#pragma once
#include "ptx.cuh"

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Half {
  u16 bits;
};
struct Bfloat {
  u16 bits;
};
// A sum that is stored as a bool.
struct Flag {
  bool set;
};
template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class T>
constexpr bool is_complex = false;
template <class Real>
constexpr bool is_complex<Complex<Real>> = true;

template <class T>
constexpr bool is_float = same<T, float> || same<T, double>;

template <bool FIRST, class A, class B>
struct Choice {
  using Type = A;
};
template <class A, class B>
struct Choice<false, A, B> {
  using Type = B;
};
template <bool FIRST, class A, class B>
using Either = typename Choice<FIRST, A, B>::Type;

template <class T>
struct Parts {
  using Real = T;
};
template <class R>
struct Parts<Complex<R>> {
  using Real = R;
};
template <class T>
using RealOf = typename Parts<T>::Real;

template <class T>
DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
DEVICE To convert(From value) {
  if constexpr (same<To, From>) {
    return value;
  } else if constexpr (is_complex<To>) {
    using Real = RealOf<To>;
    if constexpr (is_complex<From>) return {Real(value.re), Real(value.im)};
    else return {convert<Real>(value), 0};
  } else if constexpr (same<From, Half>) {
    return convert<To>(half_to_float(value.bits));
  } else if constexpr (same<From, Bfloat>) {
    return convert<To>(__uint_as_float(u32(value.bits) << 16));
  } else if constexpr (same<To, Half>) {
    return {float_to_half(float(value))};
  } else if constexpr (same<To, Bfloat> && ARCH >= 80) {
    return {u16(pack_bfloats(float(value), 0))};
  } else if constexpr (same<To, Bfloat>) {
    u32 bits = __float_as_uint(float(value));
    return {u16(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (same<From, Flag>) {
    return To(value.set);
  } else if constexpr (same<To, Flag>) {
    return {is_float<From> ? u8(i64(value)) != 0 : value != 0};  // as SciPy casts
  } else if constexpr (is_float<From> && !is_float<To>) {
    // A GPU would saturate where SciPy's cast wraps.
    return same<To, u64> && value > 0 ? To(value) : To(i64(value));
  } else {
    return To(value);
  }
}

template <class R>
DEVICE Complex<R> operator+(Complex<R> a, Complex<R> b) {
  return {a.re + b.re, a.im + b.im};
}
template <class R>
DEVICE Complex<R> operator*(Complex<R> a, Complex<R> b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
template <class R>
DEVICE Complex<R> operator*(Complex<R> a, R b) {
  return {a.re * b, a.im * b};
}
template <class R>
DEVICE Complex<R> operator/(Complex<R> a, R b) {
  return {a.re / b, a.im / b};
}
template <class R>
DEVICE bool operator!=(Complex<R> a, Complex<R> b) {
  return a.re != b.re || a.im != b.im;
}

template <bool CONJUGATE, class T>
DEVICE T conjugate_if(T value) {
  if constexpr (CONJUGATE && is_complex<T>) value.im = -value.im;
  return value;
}

// Kahan's compensated sum. Integers wrap, and have nothing to compensate.
template <class T>
struct AccurateSum {
  T total = 0, excess = 0;

  DEVICE void add(T term) {
    if constexpr (is_float<T>) {
      T corrected = term - excess, next = total + corrected;
      excess = (next - total) - corrected;
      if (!isfinite(excess)) excess = 0;  // or an infinite total would turn into NaN
      total = next;
    } else {
      total += term;
    }
  }
  DEVICE T value() const { return total; }
};

template <class Real>
struct AccurateSum<Complex<Real>> {
  AccurateSum<Real> re, im;

  DEVICE void add(Complex<Real> term) { re.add(term.re), im.add(term.im); }
  DEVICE Complex<Real> value() const { return {re.value(), im.value()}; }
};

// Merges the values of `lanes` threads, SPACING apart, into the first of them. The whole block
// calls it. The tree has a fixed order, so that the bits repeat.
template <int BLOCK, int SPACING = 1, class T, class Merge>
DEVICE T merge_lanes(T value, int lane, int lanes, Merge merge) {
  __shared__ T values[BLOCK];
  for (int half = lanes >> 1; half > 0; half >>= 1) {
    if (lane >= half && lane < 2 * half) values[threadIdx.x] = value;  // each cell is written once
    __syncthreads();
    if (lane < half) value = merge(value, values[threadIdx.x + half * SPACING]);
  }
  return value;
}
