// Vector clocks with an entry for each warp. A byte remembers its last write and four reads.
// A race is thus found whichever of its accesses ran first, and whether or not it did harm.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" char __ehdr_start, _end;  // of this library, which holds all shared memory

namespace races {
constexpr int READS = 4, BARRIERS = 128, WARPS = host::MAX_THREADS / 32;
// A launch is watched on the first 8 MiB that it touches.
constexpr int PAGE_BYTES = 256, MOST_PAGES = 1 << 15, SLOTS = 2 * MOST_PAGES;

struct Moment {
  unsigned arrivals, warp_syncs, fences;
};
struct Event {
  Moment moment;
  unsigned block, code;  // blocks count from 1; `code` is an offset in this library
  short thread;
  Access kind;
};
struct Byte {
  Event write, reads[READS];
};
struct Clock {
  unsigned arrivals[WARPS];

  void join(const Clock& other) {
    for (int w = 0; w < WARPS; ++w)
      if (other.arrivals[w] > arrivals[w]) arrivals[w] = other.arrivals[w];
  }
};
struct Span {
  size_t start, bytes;

  bool has(size_t address) const { return address - start < bytes; }
};

static struct {
  Moment moment;
  Clock known;
} threads[host::MAX_THREADS];
static struct {
  Clock open, completed;
} barriers[BARRIERS];
static struct {
  size_t number;
  Byte* bytes;
} pages[SLOTS];
static Span stacks, ignored[16];
static unsigned block, page_count, ignored_count;

void start_launch(const void* memory, size_t bytes) {
  stacks = {size_t(memory), bytes};
  ignore(host::lanes, sizeof host::lanes), ignore(&threadIdx, 4), ignore(&blockIdx, 4);
}

void end_launch() {
  for (auto& page : pages) free(page.bytes), page = {};
  page_count = 0, stacks = {};
}

void start_block() {
  block += 1;
  memset(threads, 0, sizeof threads), memset(barriers, 0, sizeof barriers);
}

void ignore(const void* state, size_t bytes) {
  for (const Span& span : ignored)
    if (span.start == size_t(state)) return;
  ignored[ignored_count++] = {size_t(state), bytes};
}

void arrive(int barrier) {
  auto& me = threads[threadIdx.x];
  Clock own = me.known;
  own.arrivals[threadIdx.x / 32] = ++me.moment.arrivals;
  barriers[barrier].open.join(own);
}
void complete(int barrier) { barriers[barrier].completed = barriers[barrier].open; }
void pass(int barrier) { threads[threadIdx.x].known.join(barriers[barrier].completed); }
void sync_warp() { threads[threadIdx.x].moment.warp_syncs += 1; }
void fence() { threads[threadIdx.x].moment.fences += 1; }

static Byte* byte_at(size_t address) {
  size_t number = address / PAGE_BYTES, slot = (number * 0x9e3779b97f4a7c15 >> 32) % SLOTS;
  while (pages[slot].bytes && pages[slot].number != number) slot = (slot + 1) % SLOTS;
  if (!pages[slot].bytes) {
    if (page_count == MOST_PAGES) return nullptr;
    page_count += 1, pages[slot] = {number, static_cast<Byte*>(calloc(PAGE_BYTES, sizeof(Byte)))};
  }
  return pages[slot].bytes + address % PAGE_BYTES;
}

// Whether nothing says that the event came before this thread's present.
static bool is_concurrent(const Event& event, bool shared) {
  if (event.block != block) return event.block && !shared;
  const auto& me = threads[threadIdx.x];
  bool same_warp = event.thread / 32 == threadIdx.x / 32;
  return event.thread != threadIdx.x &&
         event.moment.arrivals >= me.known.arrivals[event.thread / 32] &&
         !(same_warp && event.moment.warp_syncs < me.moment.warp_syncs);
}

static void report(const char* fault, const Event& first, const Event& second) {
  static char message[4096];
  Dl_info library;
  dladdr(message, &library);
  snprintf(message, sizeof message, "%s, between threads %d and %d: addr2line -i -e %s %x %x",
           fault, first.thread, second.thread, library.dli_fname, first.code, second.code);
  host::fail(message);
}

static void record(const void* pointer, size_t bytes, Access kind, void* caller) {
  size_t address = size_t(pointer);
  if (!stacks.bytes || stacks.has(address)) return;
  bool shared = Span{size_t(&__ehdr_start), size_t(&_end - &__ehdr_start)}.has(address);
  for (unsigned i = 0; shared && i < ignored_count; ++i)
    if (ignored[i].has(address)) return;
  unsigned code = static_cast<char*>(caller) - &__ehdr_start - 1;
  Event now = {threads[threadIdx.x].moment, block, code, short(threadIdx.x), kind};
  for (size_t i = 0; i < bytes; ++i) {
    Byte* byte = byte_at(address + i);
    if (!byte) return;
    Event& write = byte->write;
    if (is_concurrent(write, shared)) report("a race", write, now);
    if (kind == WRITE || kind == BULK_WRITE) {
      for (const Event& read : byte->reads)
        if (is_concurrent(read, shared)) report("a race", read, now);
      *byte = {now};
      continue;
    }
    if (kind == WGMMA_READ && write.block == block && write.kind == WRITE &&
        threads[write.thread].moment.fences == write.moment.fences)
      report("a missing fence", write, now);
    int place = 0;  // of a read that this one follows, if there is any
    while (place < READS && is_concurrent(byte->reads[place], shared)) ++place;
    byte->reads[place < READS ? place : threadIdx.x / 32 % READS] = now;
  }
}

[[gnu::noinline]] void access(const void* address, size_t bytes, Access kind) {
  record(address, bytes, kind, __builtin_return_address(0));
}
}  // namespace races

// What -fsanitize=thread calls, in place of its own library.
#pragma GCC visibility push(hidden)
#define RECORD(kind, bytes) races::record(at, bytes, races::kind, __builtin_return_address(0))
#define HOOKS(suffix, bytes, ...)                                            \
  void __tsan_read##suffix(void* at, ##__VA_ARGS__) { RECORD(READ, bytes); } \
  void __tsan_write##suffix(void* at, ##__VA_ARGS__) { RECORD(WRITE, bytes); }
extern "C" {
void __tsan_init() {}
HOOKS(1, 1);
HOOKS(2, 2);
HOOKS(4, 4);
HOOKS(8, 8);
HOOKS(16, 16);
HOOKS(_range, bytes, long bytes);
}
#pragma GCC visibility pop
