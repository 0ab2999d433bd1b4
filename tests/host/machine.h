// A GPU on the host: blocks in turn, a fibre for each thread, and a barrier as a yield.
// A thread runs as far ahead as its barriers allow, fresh shared memory holds NaN, and an
// asynchronous copy lands only when it is waited for, so missing synchronisation shows.
// Every kernel's build reads this file, so whatever can be compiled once is in machine.cpp.
#include <string.h>

#pragma GCC visibility push(hidden)
#include "races.h"

namespace host {
constexpr int MAX_THREADS = 1024, MAX_COPIES = 2048;
struct Index {
  unsigned x;
};
struct Copy {
  void* to;
  const void* from;
  int bytes;
};
struct Lane {
  alignas(8) char a[32], b[16];
  void* sums;
};  // what a lane shows its warp

extern Lane lanes[MAX_THREADS];
extern int threads;
extern char shared[];

// Returns what went wrong, or null.
const char* launch(void (*entry)(), unsigned blocks, int thread_count, int dynamic_bytes);
[[noreturn]] void fail(const char* why);
void switch_to(int thread);
bool completes_warp();

char* shared_unit(size_t address, int bytes = 16);
void load_if(int bytes, bool present, long long address, unsigned* to, unsigned long long fill);
void store(int bytes, long long address, const unsigned* from);
void copy_async(int bytes, unsigned to, const void* from, bool present);
void load_matrices(int count, bool transpose, unsigned* to, unsigned address);
void shuffle(void* value, int bytes, int source);
}  // namespace host

extern host::Index threadIdx, blockIdx;
void __syncthreads();
void __syncwarp();
void wait_for_copies();
void mma_f16(float* d, const unsigned* a, const unsigned* b);
void mma_bf16(float* d, const unsigned* a, const unsigned* b);
void mma_tf32(float* d, const unsigned* a, const unsigned* b);
void mma_f64(double* d, const double* a, const double* b);
#pragma GCC visibility pop

namespace host {
// Lanes arrive in order, so the last one runs the warp's instruction for all, and resumes the
// first.
template <class Instruction>
static void with_whole_warp(Instruction instruction) {
  if (!completes_warp()) return switch_to(threadIdx.x + 1);
  instruction(lanes + (threadIdx.x & ~31));
  switch_to(threadIdx.x & ~31);
}

// Copies from or to the GPU's memory.
[[gnu::always_inline]] inline void read(void* to, const void* from, int bytes) {
  RACES(access(from, bytes, races::READ));
  memcpy(to, from, bytes);
}
[[gnu::always_inline]] inline void write(void* to, const void* from, int bytes) {
  RACES(access(to, bytes, races::WRITE));
  memcpy(to, from, bytes);
}

template <class To, class From>
static To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}
}  // namespace host

inline float half_to_float(unsigned short bits) { return host::bits_as<_Float16>(bits); }
