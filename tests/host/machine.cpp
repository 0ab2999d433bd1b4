// The fibres, memory and warp-wide instructions of machine.h.
#include "machine.h"

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#ifdef FINDS_RACES
#include "races.cpp"
#endif

host::Index threadIdx, blockIdx;

namespace host {
constexpr int STACK_BYTES = 1 << 16;
struct Fibre {
  jmp_buf state;
  int block_barriers, warp_barriers, copy_count;
  Copy copies[MAX_COPIES];
};

Lane lanes[MAX_THREADS];
int threads;
alignas(128) char shared[228 * 1024];
static Fibre fibres[MAX_THREADS];
static jmp_buf launcher;
static const char* failure;
static int finished, shared_bytes;
static void (*kernel)();

void fail(const char* why) { failure = why, _longjmp(launcher, 1); }

void switch_to(int thread) {
  if (!_setjmp(fibres[threadIdx.x].state)) threadIdx.x = thread, _longjmp(fibres[thread].state, 1);
}

bool completes_warp() {
  int me = threadIdx.x, count = ++fibres[me].warp_barriers;
  if (me % 32 < 31) return false;
  for (int t = me & ~31; t < me; ++t)
    if (fibres[t].warp_barriers != count) fail("a warp-wide instruction ran in a divergent warp");
  return true;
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

char* shared_unit(size_t address, int bytes) {
  if (address % bytes || address + bytes > size_t(shared_bytes))
    fail("a bad shared-memory address");
  return shared + address;
}

// The fibres' stacks live only as long as the launch.
const char* launch(void (*entry)(), unsigned blocks, int thread_count, int dynamic_bytes) {
  kernel = entry, threads = thread_count, shared_bytes = dynamic_bytes, failure = nullptr;
  static char* stacks;
  static ucontext_t context;
  stacks = static_cast<char*>(malloc(size_t(threads) * STACK_BYTES));
  RACES(start_launch(stacks, size_t(threads) * STACK_BYTES));
  for (threadIdx.x = 0; int(threadIdx.x) < threads; ++threadIdx.x) {
    getcontext(&context);
    context.uc_stack = {stacks + threadIdx.x * STACK_BYTES, 0, STACK_BYTES};
    makecontext(&context, run_fibre, 0);
    if (!_setjmp(launcher)) setcontext(&context);
  }
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) {
    memset(shared, 0xff, shared_bytes + 1024), finished = 0;
    RACES(start_block());
    for (int t = 0; t < threads; ++t)
      fibres[t].block_barriers = fibres[t].warp_barriers = fibres[t].copy_count = 0;
    if (!_setjmp(launcher)) threadIdx.x = 0, _longjmp(fibres[0].state, 1);
    for (int t = 0; t < threads && !failure; ++t)
      if (fibres[t].block_barriers != fibres[0].block_barriers)
        failure = "threads missed a barrier";
    for (int i = 0; i < 1024; ++i)
      if (shared[shared_bytes + i] != char(0xff)) failure = "a write past the end of shared memory";
  }
  RACES(end_launch());
  free(stacks);
  return failure;
}

void load_if(int bytes, bool present, long long address, unsigned* to, unsigned long long fill) {
  for (int i = 0; 4 * i < bytes; ++i) to[i] = present ? 0 : fill >> i % 2 * 32;
  if (present && address % bytes) fail("a misaligned load");
  if (present) read(to, reinterpret_cast<void*>(address), bytes);
}

void store(int bytes, long long address, const unsigned* from) {
  if (address % bytes) fail("a misaligned store");
  write(reinterpret_cast<void*>(address), from, bytes);
}

void copy_async(int bytes, unsigned to, const void* from, bool present) {
  alignas(16) static const char zeros[16] = {};
  Fibre& me = fibres[threadIdx.x];
  if (!present) from = zeros;
  if (me.copy_count == MAX_COPIES || size_t(from) % bytes) fail("a bad asynchronous copy");
  me.copies[me.copy_count++] = {shared_unit(to, bytes), from, bytes};
  RACES(access(shared + to, bytes, races::WRITE));  // it may land at any time until the wait
}

void load_matrices(int count, bool transpose, unsigned* to, unsigned address) {
  Lane& me = lanes[threadIdx.x];
  if (threadIdx.x % 32 < 8 * count) read(me.a, shared_unit(address), 16);
  me.sums = to;
  with_whole_warp([=](Lane* warp) {
    for (int lane = 0; lane < 32; ++lane)
      for (int cell = 0; cell < 2 * count; ++cell) {
        int major = lane / 4, minor = lane % 4 * 2 + cell % 2;
        const char* row = warp[cell / 2 * 8 + (transpose ? minor : major)].a;
        memcpy(static_cast<char*>(warp[lane].sums) + 2 * cell,
               row + 2 * (transpose ? major : minor), 2);
      }
  });
}

void shuffle(void* value, int bytes, int source) {
  Lane& me = lanes[threadIdx.x];
  memcpy(me.a, value, bytes), me.b[0] = source, me.sums = value;
  with_whole_warp([=](Lane* warp) {
    for (int lane = 0; lane < 32; ++lane)
      memcpy(warp[lane].sums, warp[int(warp[lane].b[0])].a, bytes);
  });
}

// D += A * B for the warp, with the fragment layouts of the PTX manual. `read(words, i)` gives
// the i-th of the PER_WORD values in each word.
// Real tensor cores truncate their float32 sums, and so does this.
template <int PER_WORD, class Sum, class Word, class Read>
static void mma(Sum* d, const Word* a, const Word* b, Read read) {
  Lane& me = lanes[threadIdx.x];
  memcpy(me.a, a, 4 * sizeof(Word)), memcpy(me.b, b, 2 * sizeof(Word)), me.sums = d;
  with_whole_warp([read](Lane* warp) {
    constexpr int K = 8 * PER_WORD;
    using Row [[gnu::vector_size(64)]] = double;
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

void __syncthreads() {
  ++host::fibres[threadIdx.x].block_barriers;
  RACES(arrive(0));
  if (int(threadIdx.x) == host::threads - 1) RACES(complete(0));
  host::switch_to((threadIdx.x + 1) % host::threads);
  RACES(pass(0));
}

void __syncwarp() {
  host::with_whole_warp([](host::Lane*) {});
  RACES(sync_warp());
}

void wait_for_copies() {
  host::Fibre& me = host::fibres[threadIdx.x];
  while (me.copy_count > 0) {
    const host::Copy& copy = me.copies[--me.copy_count];
    RACES(access(copy.from, copy.bytes, races::READ));
    host::write(copy.to, copy.from, copy.bytes);
  }
}

using host::bits_as;
void mma_f16(float* d, const unsigned* a, const unsigned* b) {
  host::mma<2>(d, a, b, [](unsigned word, int i) { return half_to_float(word >> 16 * i); });
}
void mma_bf16(float* d, const unsigned* a, const unsigned* b) {
  host::mma<2>(d, a, b, [](unsigned word, int i) { return bits_as<float>(word >> 16 * i << 16); });
}
void mma_tf32(float* d, const unsigned* a, const unsigned* b) {
  host::mma<1>(d, a, b, [](unsigned word, int) { return bits_as<float>(word & 0xffffe000); });
}
void mma_f64(double* d, const double* a, const double* b) {
  host::mma<1>(d, a, b, [](double value, int) { return value; });
}
