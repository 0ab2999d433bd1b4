// Finds two accesses to one byte, at least one of them a write, that no barrier puts in order.
// With FINDS_RACES, -fsanitize=thread reports the kernel's own accesses to races.cpp, and the
// machine reports those of its instructions, and its barriers, through RACES.
#ifdef FINDS_RACES
#define RACES(call) races::call
#else
#define RACES(call) (void)0
#endif

namespace races {
// wgmma sees a thread's store to shared memory only after that thread's fence.
enum Access : char { READ, WRITE, WGMMA_READ, BULK_WRITE };

void start_launch(const void* stacks, size_t bytes);
void end_launch();
void start_block();
void ignore(const void* state, size_t bytes);  // the machine's own
void access(const void* address, size_t bytes, Access kind);

// Barriers 0 to 15 are the numbered ones. Whole warps arrive at any barrier.
inline int mbarrier(unsigned address) { return 16 + address / 8; }
void arrive(int barrier);
void complete(int barrier);
void pass(int barrier);
void sync_warp();
void fence();
}  // namespace races
