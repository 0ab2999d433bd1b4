// Hopper's own instructions (sm_90a), one thin wrapper each.
// tests/host/hopper_on_host.h defines the same names, so that these kernels also run on a CPU.
#ifndef CUPYCONV_HOPPER
#define CUPYCONV_HOPPER
#include "../../numbers.cuh"

// Dynamic shared memory, aligned to the period of wgmma's swizzle, which goes by the address.
DEVICE char* aligned_shared() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return aligned_bytes;
}

// A barrier among `count` threads, in whole warps. Number 0 is that of __syncthreads().
DEVICE void sync_threads(int number, int count) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(count) : "memory");
}

// The whole warpgroup takes more registers for each thread, or gives some back.
template <int COUNT, bool MORE>
DEVICE void set_registers() {
  if constexpr (MORE) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An mbarrier completes a phase once `count` threads have arrived and all its copies have landed.
DEVICE void start_barrier(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Waits until the phase of this parity is complete. A new barrier passes at once for parity 1.
DEVICE void wait_for_phase(u32 barrier, int parity) {
  asm volatile(
      "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra AGAIN;}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Has the copy engine bring a multiple of 16 bytes, for which the barrier's phase then waits.
DEVICE void copy_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile(
      "mbarrier.expect_tx.shared::cta.b64 [%3], %2;"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Lets wgmma and the copy engine see this thread's stores to shared memory.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Products are issued in batches, between these two.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>  // batches that may still run
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a sum's other uses across this point.
DEVICE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// d = a * b, plus d if `adds`, on a 64 x N tile of the warpgroup. `a` is a fragment as for
// mma.sync, and `b` describes shared memory. T is Half, Bfloat, or float for TF32.
// With TRANSPOSED, which is for 16-bit types, a unit of b runs along N.
template <class T, int N, bool TRANSPOSED>
DEVICE void wgmma(float* d, u32* a, u64 b, bool adds) {
  // The other operands pose as outputs, so that their numbers do not depend on N.
  u32 flag = adds;
#define PLACES_16 "%6,%7,%8,%9,%10,%11,%12,%13"
#define PLACES_32 PLACES_16 ",%14,%15,%16,%17,%18,%19,%20,%21"
#define PLACES_48 PLACES_32 ",%22,%23,%24,%25,%26,%27,%28,%29"
#define PLACES_64 PLACES_48 ",%30,%31,%32,%33,%34,%35,%36,%37"
#define PLACES_80 PLACES_64 ",%38,%39,%40,%41,%42,%43,%44,%45"
#define PLACES_96 PLACES_80 ",%46,%47,%48,%49,%50,%51,%52,%53"
#define PLACES_128 PLACES_96 ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69"
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16 FOUR(0), FOUR(4)
#define SUMS_32 SUMS_16, FOUR(8), FOUR(12)
#define SUMS_48 SUMS_32, FOUR(16), FOUR(20)
#define SUMS_64 SUMS_48, FOUR(24), FOUR(28)
#define SUMS_80 SUMS_64, FOUR(32), FOUR(36)
#define SUMS_96 SUMS_80, FOUR(40), FOUR(44)
#define SUMS_128 SUMS_96, FOUR(48), FOUR(52), FOUR(56), FOUR(60)
#define ISSUE(n, types, transposed)                                                           \
  asm volatile(                                                                               \
      "{.reg .pred adds; setp.ne.u32 adds, %5, 0; wgmma.mma_async.sync.aligned.m64n" #n types \
      " {" PLACES_##n "}, {%0,%1,%2,%3}, %4, adds, 1, 1" transposed ";}"                      \
      : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(flag), SUMS_##n)
#define FOR_WIDTH(n)                                                                    \
  if constexpr (N == n) {                                                               \
    if constexpr (same<T, float>) ISSUE(n, "k8.f32.tf32.tf32", "");                     \
    else if constexpr (same<T, Half> && TRANSPOSED) ISSUE(n, "k16.f32.f16.f16", ", 1"); \
    else if constexpr (same<T, Half>) ISSUE(n, "k16.f32.f16.f16", ", 0");               \
    else if constexpr (TRANSPOSED) ISSUE(n, "k16.f32.bf16.bf16", ", 1");                \
    else ISSUE(n, "k16.f32.bf16.bf16", ", 0");                                          \
  }
  static_assert(N % 16 == 0 && (N <= 96 || N == 128));
  FOR_WIDTH(16) FOR_WIDTH(32) FOR_WIDTH(48) FOR_WIDTH(64) FOR_WIDTH(80) FOR_WIDTH(96) FOR_WIDTH(128)
}

#endif
