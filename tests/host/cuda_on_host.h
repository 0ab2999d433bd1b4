// Lets g++ compile the package's CUDA kernels for the machine of machine.h. It stands in for
// ptx.cuh.
#define CUPYCONV_PTX
#include "machine.h"

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define ATOMIC [[gnu::no_sanitize_thread]]

static bool __syncthreads_or(bool vote) {
  static bool any;
  RACES(ignore(&any, sizeof any));
  any = vote || (any && threadIdx.x > 0);  // thread 0 arrives first
  __syncthreads();
  bool result = any;
  __syncthreads();
  return result;
}

template <class T>
static T __shfl_sync(unsigned, T value, int source) {
  host::shuffle(&value, sizeof value, source);
  return value;
}

static unsigned largest_in_warp(unsigned value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    unsigned other = __shfl_sync(~0u, value, threadIdx.x % 32 ^ distance);
    value = other > value ? other : value;
  }
  return value;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
// Instead of math.h, which would double the time of every build.
#define isfinite __builtin_isfinite
#define fabsf __builtin_fabsf

#define fabs __builtin_fabs
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
// The volatile keeps g++ from fusing a product with a sum.
inline double __dmul_rn(double a, double b) {
  volatile double product = a * b;
  return product;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return __builtin_clz(bits); }
ATOMIC inline void atomicMax(unsigned* to, unsigned value) { *to = value > *to ? value : *to; }
ATOMIC inline void atomicOr(unsigned* to, unsigned bits) { *to |= bits; }
inline float __uint_as_float(unsigned bits) { return host::bits_as<float>(bits); }
inline unsigned __float_as_uint(float value) { return host::bits_as<unsigned>(value); }
inline int __double2loint(double value) { return host::bits_as<long long>(value); }
inline int __double2hiint(double value) { return host::bits_as<long long>(value) >> 32; }
inline double __hiloint2double(unsigned high, unsigned low) {
  return host::bits_as<double>((unsigned long long)high << 32 | low);
}
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned selector) {
  unsigned long long bytes = (unsigned long long)b << 32 | a;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline char* dynamic_shared() { return host::shared; }
inline unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - host::shared;
}
template <class T>
inline T& shared_at(int address) {
  return *reinterpret_cast<T*>(host::shared_unit(address, sizeof(T)));
}
template <int BYTES>
static void load_words(int address, unsigned* to) {
  host::read(to, host::shared_unit(address, BYTES), BYTES);
}
template <int BYTES>
static void store_words(int address, const unsigned* from) {
  host::write(host::shared_unit(address, BYTES), from, BYTES);
}
template <class T>
inline T opaque(T value) {
  return value;
}
template <int BYTES>
static void load_if(bool present, long long address, unsigned* to, unsigned long long fill = 0) {
  host::load_if(BYTES, present, address, to, fill);
}
template <int BYTES>
static void load_global(const void* from, unsigned* to) {
  load_if<BYTES>(true, size_t(from), to);
  // Even a load whose value is dropped has to stay within what was written.
  if (to[0] == ~0u && to[1] == ~0u) host::fail("a load from a guard, or from unwritten scratch");
}
template <int BYTES>
static void store_if(bool present, long long address, const unsigned* from) {
  if (present) host::store(BYTES, address, from);
}
inline unsigned short float_to_half(float value) {
  return host::bits_as<unsigned short>(_Float16(value));
}
inline unsigned pack_halves(float low, float high) {
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
}
template <bool HIGH>
inline float half_of_word(unsigned word) {
  return half_to_float(word >> 16 * HIGH);
}
inline unsigned smaller_of_pairs(unsigned a, unsigned b) {
  return ((a >> 16 < b >> 16 ? a : b) & 0xffff0000) | ((a << 16 < b << 16 ? a : b) & 0xffff);
}
inline unsigned larger_of_pairs(unsigned a, unsigned b) { return ~smaller_of_pairs(~a, ~b); }
inline unsigned sum_of_pairs(unsigned a, unsigned b) {
  return ((a >> 16) + (b >> 16)) << 16 | ((a + b) & 0xffff);
}
inline float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float subtract_unflushed(float a, float b) { return a - b; }

// To nearest, ties to even, dropping the lowest `dropped` bits.
inline unsigned round_bits(float value, int dropped) {
  unsigned bits = __float_as_uint(value);
  bits = value != value ? 0x7fffffff : bits + (1u << dropped - 1) - 1 + (bits >> dropped & 1);
  return bits >> dropped << dropped;
}
inline unsigned round_to_tf32(float value) { return round_bits(value, 13); }
inline unsigned pack_bfloats(float low, float high) {
  return round_bits(low, 16) >> 16 | round_bits(high, 16);
}

template <int BYTES = 16>
static void copy_async(unsigned to, const void* from, bool present = true) {
  host::copy_async(BYTES, to, from, present);
}

template <int COUNT, bool TRANSPOSE>
static void load_matrices(unsigned* to, unsigned address) {
  host::load_matrices(COUNT, TRANSPOSE, to, address);
}

// The smaller shapes are the larger ones with the other fragments zero.
static void mma_f16_k8(float* d, unsigned a0, unsigned a1, unsigned b0) {
  unsigned a[4] = {a0, a1}, b[2] = {b0};
  mma_f16(d, a, b);
}
static void mma_f64_m8k4(double* d, double a0, double b0) {
  double sums[4] = {d[0], d[1]}, a[4] = {a0}, b[2] = {b0};
  mma_f64(sums, a, b);
  d[0] = sums[0], d[1] = sums[1];
}

// A kernel's arguments are its arrays, then its record.
template <class Params, class... Arguments, class... Known>
static void call(void (*kernel)(Arguments...), void** arrays, const Params& p, Known... known) {
  if constexpr (sizeof...(Known) + 1 < sizeof...(Arguments))
    call(kernel, arrays + 1, p, known..., *arrays);
  else reinterpret_cast<void (*)(Known..., Params)>(kernel)(known..., p);
}

// Follows the kernel's source. `args` holds the address of the record, then those of the arrays.
#define HOST_ENTRY(name)                                                                       \
  extern "C" const char* launch(unsigned blocks, int threads, int shared_bytes, void** args) { \
    static Params p;                                                                           \
    memcpy(&p, args[0], sizeof p);                                                             \
    static void** arrays;                                                                      \
    arrays = args + 1;                                                                         \
    return host::launch([] { call(name, arrays, p); }, blocks, threads, shared_bytes);         \
  }
