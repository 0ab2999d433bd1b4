// Follows cuda_on_host.h, and stands in for gemm/wgmma/instructions.cuh.
// A warp runs until it has to wait, and then the next one does. A bulk copy lands only when its
// barrier's phase ends, and a product is taken only when it is waited for.
#define CUPYCONV_HOPPER
#include "numbers.cuh"

namespace host {
static int fruitless_polls, arrived[16], rounds[16];

template <class Ready>
static void wait_until(Ready ready) {
  while (true) {
    bool done;
    lanes[threadIdx.x].sums = &done;
    with_whole_warp([&](Lane* warp) {
      bool now = ready();
      for (int lane = 0; lane < 32; ++lane) *static_cast<bool*>(warp[lane].sums) = now;
      fruitless_polls = now ? 0 : fruitless_polls + 1;
      if (fruitless_polls > threads) fail("a deadlock");
    });
    if (done) return;
    switch_to((threadIdx.x + 1) % threads);
  }
}

struct Barrier {
  u16 count, missing, phase;
};

struct BulkCopy : Copy {
  u32 barrier;
};
static BulkCopy bulk_copies[MAX_COPIES];
static int bulk_count;

struct Product {
  void (*take)(const Product&);
  float* d;
  u32 a[4];
  u64 b;
  bool adds;
  int batch;
};
static struct {
  Product products[64];
  int issued, taken, batches;
} queues[MAX_THREADS];

// This lane's fragment of the eight columns of b from `first` on.
template <class T, bool TRANSPOSED>
static void read_fragment(u64 descriptor, int first, u32 (&b)[2]) {
  constexpr int PER_WORD = 4 / sizeof(T), PER_UNIT = 4 * PER_WORD;
  auto field = [&](int bit) { return int(descriptor >> bit & 0x3fff); };
  auto element = [&](int k, int n) {
    int square = field(0) + k / PER_UNIT * field(16) + n / 8 * field(32);
    int place = square + (TRANSPOSED ? k % 8 : n % 8);
    if (descriptor >> 62 == 1) {  // the 128-byte swizzle, which goes by the address
      place = field(0) + k / PER_UNIT + n / 8 * field(32) + n % 8 * 8;
      place ^= place / 8 % 8;
    }
    const char* cell = shared_unit(16 * place) + (TRANSPOSED ? n % 8 : k % PER_UNIT) * sizeof(T);
    RACES(access(cell, sizeof(T), races::WGMMA_READ));
    u32 bits = 0;
    memcpy(&bits, cell, sizeof(T));
    return bits;
  };
  int lane = threadIdx.x % 32;
  for (int r = 0; r < 2; ++r)
    for (int i = 0; i < PER_WORD; ++i)
      b[r] |= element((lane % 4 + 4 * r) * PER_WORD + i, first + lane / 4) << 16 * i;
}

template <class T, int N, bool TRANSPOSED>
static void take_product(const Product& product) {
  if (!product.adds) memset(product.d, 0, N / 2 * sizeof(float));
  for (int first = 0; first < N; first += 8) {
    u32 b[2] = {};
    read_fragment<T, TRANSPOSED>(product.b, first, b);
    auto multiply = same<T, float> ? mma_tf32 : same<T, Half> ? mma_f16 : mma_bf16;
    multiply(product.d + first / 2, product.a, b);
  }
}
}  // namespace host

static char* aligned_shared() {
  using namespace host;
#define OWN(state) RACES(ignore(&state, sizeof state))
  OWN(fruitless_polls), OWN(arrived), OWN(rounds), OWN(bulk_copies), OWN(bulk_count), OWN(queues);
  return dynamic_shared();
}

static void sync_threads(int number, int count) {
  using host::arrived, host::rounds;
  int round = rounds[number];
  RACES(arrive(number));
  host::with_whole_warp([&](host::Lane*) {
    if ((arrived[number] += 32) < count) return;
    arrived[number] = 0, rounds[number] += 1;
    RACES(complete(number));
  });
  host::wait_until([&] { return rounds[number] != round; });
  RACES(pass(number));
}

template <int COUNT, bool MORE>
static void set_registers() {}

ATOMIC static void start_barrier(u32 barrier, int count) {
  *reinterpret_cast<host::Barrier*>(host::shared_unit(barrier, 8)) = {u16(count), u16(count), 0};
}

ATOMIC static void arrive(u32 address) {
  using namespace host;
  Barrier& barrier = *reinterpret_cast<Barrier*>(shared_unit(address, 8));
  RACES(arrive(races::mbarrier(address)));
  if (--barrier.missing > 0) return;
  RACES(complete(races::mbarrier(address)));
  barrier.missing = barrier.count, barrier.phase ^= 1;
  for (int i = bulk_count - 1; i >= 0; --i)
    if (BulkCopy& copy = bulk_copies[i]; copy.barrier == address)
      memcpy(copy.to, copy.from, copy.bytes), copy = bulk_copies[--bulk_count];
}

ATOMIC static int phase_of(u32 barrier) {
  return reinterpret_cast<host::Barrier*>(host::shared + barrier)->phase;
}

static void wait_for_phase(u32 barrier, int parity) {
  host::wait_until([&] { return phase_of(barrier) != parity; });
  RACES(pass(races::mbarrier(barrier)));
}

static void copy_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  if (size_t(from) % 16 || host::bulk_count == host::MAX_COPIES) host::fail("a bad bulk copy");
  host::shared_unit(to + bytes - 16);
  RACES(access(from, bytes, races::READ));
  RACES(access(host::shared + to, bytes, races::BULK_WRITE));
  host::bulk_copies[host::bulk_count++] = {{host::shared_unit(to), from, bytes}, barrier};
}

static void publish_stores() { RACES(fence()); }
static void open_products() {}
static void close_products() { host::queues[threadIdx.x].batches += 1; }
static void pin(float&) {}

template <int PENDING>
static void wait_for_products() {
  auto& queue = host::queues[threadIdx.x];
  for (; queue.taken < queue.issued; ++queue.taken) {
    const host::Product& product = queue.products[queue.taken % 64];
    if (product.batch >= queue.batches - PENDING) break;
    product.take(product);
  }
}

template <class T, int N, bool TRANSPOSED>
static void wgmma(float* d, const u32* a, u64 b, bool adds) {
  auto& queue = host::queues[threadIdx.x];
#ifdef FINDS_RACES  // it may read b at any time until the wait
  u32 unused[2] = {};
  for (int first = 0; first < N; first += 8) host::read_fragment<T, TRANSPOSED>(b, first, unused);
#endif
  queue.products[queue.issued++ % 64] = {
      host::take_product<T, N, TRANSPOSED>, d, {a[0], a[1], a[2], a[3]}, b, adds, queue.batches};
}
