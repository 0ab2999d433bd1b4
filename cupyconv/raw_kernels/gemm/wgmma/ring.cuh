// Hands stages from the producers, which load them, to the consumers, which multiply.
//
// The first THREADS threads are the consumers. After them come TEAMS teams of producers, which
// take the stages in turn, so that one team's loads are in flight while the other stores. Stages
// go round a ring of buffers. Each has a barrier that says it is full, and one that says it is
// free.
#pragma once
#include "../../geometry.cuh"
#include "../block.cuh"
#include "instructions.cuh"

// For a lambda. The compiler may leave a long one as a call, and the sums would then leave the
// registers.
#define INLINE __attribute__((always_inline))

// A buffer begins with the operand that gives the rows: the filters, or dy. wgmma reads that in
// squares of eight units. Distances are in units.
struct Layout {
  Divisor blocks;
  Count jobs, marks_per_block, buffers, buffer_pitch;
  Count patch_cell, slice_pitch;                // of the input patch
  Count first_table, table_pitch;               // of the patch tables, which follow the buffers
  Count depth_pitch, octet_pitch, plane_pitch;  // dy's Pitches
  Count copy_width;                             // the positions of dy in one copy
  Divisor stack_pitch;  // positions from one of a warp's fragments to the next, in a correlation
  Count zero;           // which the compiler cannot know
};

// To the next square along the sum, along the rows, and in the next plane.
struct Pitches {
  u32 depth, octet, plane;
};

struct Stage {
  int steps;
  float factor;  // that undoes its scales, or zero if it is marked; see scaling.cuh
};

constexpr int ALL_THREADS = THREADS + TEAMS * STAGERS;

// The start of dynamic shared memory. The kernel's own tables follow, and at RING_START the
// buffers.
struct Control {
  u64 full[MOST_BUFFERS], free[MOST_BUFFERS];
  Stage stages[MOST_BUFFERS];
  int offsets[MOST_BUFFERS][STEP_TABLE];  // for the main loop
};

DEVICE Control& control() { return *reinterpret_cast<Control*>(aligned_shared()); }

template <class Tables>
DEVICE Tables& tables_of_kernel() {
  static_assert(sizeof(Control) % 16 == 0 && sizeof(Control) + sizeof(Tables) <= RING_START);
  return *reinterpret_cast<Tables*>(&control() + 1);
}

// Each team has two, since its warps may be a patch apart.
DEVICE i64* patch_table(const Layout& layout, int team, int which) {
  Unit* units = reinterpret_cast<Unit*>(aligned_shared() + RING_START);
  return reinterpret_cast<i64*>(units + layout.first_table +
                                (2 * team + which) * layout.table_pitch);
}

// Tells the compiler that all lanes hold the same value.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

class Ring {
 public:
  int buffer = 0;

  DEVICE explicit Ring(const Layout& layout) : layout(layout) {}

  DEVICE Unit* units() const {
    return reinterpret_cast<Unit*>(aligned_shared() + RING_START) +
           buffer * int(layout.buffer_pitch);
  }
  DEVICE u32 first_unit() const { return shared_address(units()) / sizeof(Unit); }
  DEVICE int* offsets() const { return control().offsets[buffer]; }
  DEVICE u32 full() const { return shared_address(control().full + buffer); }

  DEVICE void advance() {
    if (++buffer == layout.buffers) buffer = 0, parity ^= 1;
  }

  DEVICE void wait_until_free() const { wait_for_phase(free(), parity ^ 1); }

  DEVICE void hand_over(Stage stage) const {
    if (stager_id() == 0) control().stages[buffer] = stage;
    __syncwarp();  // or the compiler keeps less in uniform registers, and spills
    arrive(full());
  }

  DEVICE Stage wait_until_full() const {
    wait_for_phase(full(), parity);
    Stage stage = control().stages[buffer];
    return {uniform(stage.steps), stage.factor};
  }

  DEVICE void give_back() const { arrive(free()); }

 private:
  const Layout& layout;
  int parity = 0;

  DEVICE u32 free() const { return shared_address(control().free + buffer); }
};

DEVICE void sync_consumers() { sync_threads(1, THREADS); }
DEVICE void sync_team(int team) { sync_threads(2 + team, STAGERS); }

// Runs `consume()` or `produce(team)`, each with its own share of the registers.
template <class Produce, class Consume>
DEVICE void take_roles(Produce produce, Consume consume) {
  if (threadIdx.x < MOST_BUFFERS) {
    start_barrier(shared_address(control().full + threadIdx.x), STAGERS);
    start_barrier(shared_address(control().free + threadIdx.x), THREADS);
    publish_stores();
  }
  __syncthreads();
  int warp = uniform(warp_id());
  if (warp < WARPS) {
    set_registers<CONSUMER_REGISTERS, true>();
    consume();
  } else {
    set_registers<PRODUCER_REGISTERS, false>();
    produce(TEAMS > 1 ? (warp - WARPS) / 4 : 0);
  }
}
