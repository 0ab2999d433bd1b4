// Lets g++ run the package's CUDA kernels: blocks in turn, a fibre for each thread, and a barrier
// as a yield. It stands in for ptx.cuh, with the fragment layouts of the PTX manual.
// A thread runs as far ahead as its barriers allow, fresh shared memory holds NaN, and an
// asynchronous copy lands only when it is waited for, so missing synchronisation shows.
#define CUPYCONV_PTX
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define DEVICE inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

static struct {
  unsigned x;
} threadIdx, blockIdx;

namespace host {
constexpr int MAX_THREADS = 1024, MAX_COPIES = 2048, STACK_BYTES = 1 << 16;
struct Copy {
  void* to;
  const void* from;
  int bytes;
};
struct Fibre {
  jmp_buf state;
  int block_barriers, warp_barriers, copy_count;
  Copy copies[MAX_COPIES];
};
struct Lane {
  alignas(8) char a[32], b[16];
  void* sums;
};  // what a lane shows its warp

static Fibre fibres[MAX_THREADS];
static Lane lanes[MAX_THREADS];
static jmp_buf launcher;
static const char* failure;
static int threads, finished, shared_bytes;
static void (*kernel)();
alignas(128) static char shared[228 * 1024];

[[noreturn]] static void fail(const char* why) { failure = why, _longjmp(launcher, 1); }

static void switch_to(int thread) {
  if (!_setjmp(fibres[threadIdx.x].state)) threadIdx.x = thread, _longjmp(fibres[thread].state, 1);
}

// Lanes arrive in order, so the last one runs the warp's instruction for all, and resumes the
// first.
template <class Instruction>
static void with_whole_warp(Instruction instruction) {
  int me = threadIdx.x, first = me & ~31, count = ++fibres[me].warp_barriers;
  if (me % 32 < 31) return switch_to(me + 1);
  for (int t = first; t < me; ++t)
    if (fibres[t].warp_barriers != count) fail("a warp-wide instruction ran in a divergent warp");
  instruction(lanes + first);
  switch_to(first);
}

static void run_fibre() {
  if (!_setjmp(fibres[threadIdx.x].state)) _longjmp(launcher, 1);
  while (true) {
    int block = blockIdx.x;
    kernel();
    finished += 1;
    // Warps that wait for one another may end in any order.
    while (int(blockIdx.x) == block) {
      if (finished < threads) switch_to((threadIdx.x + 1) % threads);
      else if (!_setjmp(fibres[threadIdx.x].state)) _longjmp(launcher, 1);
    }
  }
}

static char* shared_unit(size_t address, int bytes = 16) {
  if (address % bytes || address + bytes > size_t(shared_bytes))
    fail("a bad shared-memory address");
  return shared + address;
}

// Returns what went wrong, or null. The fibres' stacks live only as long as the launch.
static const char* launch(void (*entry)(), unsigned blocks, int thread_count, int dynamic_bytes) {
  kernel = entry, threads = thread_count, shared_bytes = dynamic_bytes, failure = nullptr;
  static char* stacks;
  static ucontext_t context;
  stacks = static_cast<char*>(malloc(size_t(threads) * STACK_BYTES));
  for (threadIdx.x = 0; int(threadIdx.x) < threads; ++threadIdx.x) {
    getcontext(&context);
    context.uc_stack = {stacks + threadIdx.x * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, run_fibre, 0);
    if (!_setjmp(launcher)) setcontext(&context);
  }
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) {
    memset(shared, 0xff, shared_bytes + 1024), finished = 0;
    for (int t = 0; t < threads; ++t)
      fibres[t].block_barriers = fibres[t].warp_barriers = fibres[t].copy_count = 0;
    if (!_setjmp(launcher)) threadIdx.x = 0, _longjmp(fibres[0].state, 1);
    for (int t = 0; t < threads && !failure; ++t)
      if (fibres[t].block_barriers != fibres[0].block_barriers)
        failure = "threads missed a barrier";
    for (int i = 0; i < 1024; ++i)
      if (shared[shared_bytes + i] != char(0xff)) failure = "a write past the end of shared memory";
  }
  free(stacks);
  return failure;
}

template <class To, class From>
static To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// D += A * B for the warp. `read(words, i)` gives the i-th of the PER_WORD values in each word.
// Real tensor cores truncate their float32 sums, and so does this.
template <int PER_WORD, class Sum, class Word, class Read>
static void mma(Sum* d, const Word* a, const Word* b, Read read) {
  Lane& me = lanes[threadIdx.x];
  memcpy(me.a, a, 4 * sizeof(Word)), memcpy(me.b, b, 2 * sizeof(Word)), me.sums = d;
  with_whole_warp([read](Lane* warp) {
    constexpr int K = 8 * PER_WORD;
    using Row [[gnu::vector_size(64)]] = double;  // -O1 would take the eight columns one by one
    double left[16][K];
    Row right[K];
    for (int lane = 0; lane < 32; ++lane) {
      Word a[4], b[2];
      memcpy(a, warp[lane].a, sizeof a), memcpy(b, warp[lane].b, sizeof b);
      for (int i = 0; i < PER_WORD; ++i) {
        for (int r = 0; r < 4; ++r)
          left[lane / 4 + r % 2 * 8][(lane % 4 + r / 2 * 4) * PER_WORD + i] = read(a[r], i);
        for (int r = 0; r < 2; ++r)
          right[(lane % 4 + r * 4) * PER_WORD + i][lane / 4] = read(b[r], i);
      }
    }
    for (int row = 0; row < 16; ++row) {
      Row products = {};
      for (int k = 0; k < K; ++k) products += left[row][k] * right[k];
      for (int column = 0; column < 8; ++column) {
        Sum& sum = static_cast<Sum*>(warp[row % 8 * 4 + column / 2].sums)[row / 8 * 2 + column % 2];
        unsigned long long kept = sizeof(Sum) == 4 ? ~0ull << 29 : ~0ull;
        sum = bits_as<double>(bits_as<unsigned long long>(sum + products[column]) & kept);
      }
    }
  });
}
}  // namespace host

static void __syncthreads() {
  ++host::fibres[threadIdx.x].block_barriers;
  host::switch_to((threadIdx.x + 1) % host::threads);
}

static bool __syncthreads_or(bool vote) {
  static bool any;
  any = vote || (any && threadIdx.x > 0);  // thread 0 arrives first
  __syncthreads();
  bool result = any;
  __syncthreads();
  return result;
}

static void __syncwarp() {
  host::with_whole_warp([](host::Lane*) {});
}

template <class T>
static T __shfl_sync(unsigned, T value, int source) {
  host::Lane& me = host::lanes[threadIdx.x];
  memcpy(me.a, &value, sizeof value), memcpy(me.b, &source, sizeof source), me.sums = &value;
  host::with_whole_warp([](host::Lane* warp) {
    for (int lane = 0; lane < 32; ++lane)
      memcpy(warp[lane].sums, warp[int(warp[lane].b[0])].a, sizeof(T));
  });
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
inline void atomicMax(unsigned* to, unsigned value) { *to = value > *to ? value : *to; }
inline void atomicOr(unsigned* to, unsigned bits) { *to |= bits; }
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
  memcpy(to, host::shared_unit(address, BYTES), BYTES);
}
template <int BYTES>
static void store_words(int address, const unsigned* from) {
  memcpy(host::shared_unit(address, BYTES), from, BYTES);
}
template <class T>
inline T opaque(T value) {
  return value;
}
template <int BYTES>
static void load_if(bool present, long long address, unsigned* to, unsigned long long fill = 0) {
  for (int i = 0; 4 * i < BYTES; ++i) to[i] = present ? 0 : fill >> i % 2 * 32;
  if (present && address % BYTES) host::fail("a misaligned load");
  if (present) memcpy(to, reinterpret_cast<void*>(address), BYTES);
}
template <int BYTES>
static void load_global(const void* from, unsigned* to) {
  load_if<BYTES>(true, size_t(from), to);
  // Even a load whose value is dropped has to stay within what was written.
  if (to[0] == ~0u && to[1] == ~0u) host::fail("a load from a guard, or from unwritten scratch");
}
template <int BYTES>
static void store_if(bool present, long long address, const unsigned* from) {
  if (present && address % BYTES) host::fail("a misaligned store");
  if (present) memcpy(reinterpret_cast<void*>(address), from, BYTES);
}
inline float half_to_float(unsigned short bits) { return host::bits_as<_Float16>(bits); }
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
  alignas(16) static const char zeros[16] = {};
  host::Fibre& me = host::fibres[threadIdx.x];
  if (!present) from = zeros;
  if (me.copy_count == host::MAX_COPIES || size_t(from) % BYTES)
    host::fail("a bad asynchronous copy");
  me.copies[me.copy_count++] = {host::shared_unit(to, BYTES), from, BYTES};
}

static void wait_for_copies() {
  host::Fibre& me = host::fibres[threadIdx.x];
  while (me.copy_count > 0) {
    const host::Copy& copy = me.copies[--me.copy_count];
    memcpy(copy.to, copy.from, copy.bytes);
  }
}

template <int COUNT, bool TRANSPOSE>
static void load_matrices(unsigned* to, unsigned address) {
  host::Lane& me = host::lanes[threadIdx.x];
  if (threadIdx.x % 32 < 8 * COUNT) memcpy(me.a, host::shared_unit(address), 16);
  me.sums = to;
  host::with_whole_warp([](host::Lane* warp) {
    for (int lane = 0; lane < 32; ++lane)
      for (int cell = 0; cell < 2 * COUNT; ++cell) {
        int major = lane / 4, minor = lane % 4 * 2 + cell % 2;
        const char* row = warp[cell / 2 * 8 + (TRANSPOSE ? minor : major)].a;
        memcpy(static_cast<char*>(warp[lane].sums) + 2 * cell,
               row + 2 * (TRANSPOSE ? major : minor), 2);
      }
  });
}

static void mma_f16(float* d, const unsigned* a, const unsigned* b) {
  host::mma<2>(d, a, b, [](unsigned word, int i) { return half_to_float(word >> 16 * i); });
}
static void mma_bf16(float* d, const unsigned* a, const unsigned* b) {
  host::mma<2>(d, a, b, [](unsigned word, int i) { return __uint_as_float(word >> 16 * i << 16); });
}
static void mma_tf32(float* d, const unsigned* a, const unsigned* b) {
  host::mma<1>(d, a, b, [](unsigned word, int) { return __uint_as_float(word & 0xffffe000); });
}
static void mma_f64(double* d, const double* a, const double* b) {
  host::mma<1>(d, a, b, [](double value, int) { return value; });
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
