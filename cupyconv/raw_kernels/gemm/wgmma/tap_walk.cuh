// The correlation's walk over taps; see loop.cuh.
//
// A warp's TILES fragments are stacked along the tile's axis STACK_AXIS. If that is the middle one,
// the next tap along it meets the next fragment, which is how this walk slides.
// With MERGED_PHASES a step has all the STEP_TAPS taps of the last axis, whose phases alternate.
#pragma once
#include "loop.cuh"
#include "../correlate.cuh"

// Whether a lane's two columns are neighbours, for the sake of wider stores.
constexpr bool PAIRED = !ROWS_FASTEST && WRITE_WIDTH > MERGED_PHASES;

// The position of the first or `second` column of fragment row `row`, at the foot of the stack.
// Half of the lanes hold their pairs reversed, so that ldmatrix still meets all banks.
DEVICE int position_of(const Params& p, int row, bool second) {
  int face = 16 * warp_id() + (PAIRED ? 2 * row + (second ^ row / 4) : row + 8 * second);
  int along = take(face, p.layout.stack_pitch);
  return face * TILES * int(p.layout.stack_pitch.value) + along;
}

class TapWalk {
 public:
  static constexpr int N = FILTERS, GRAIN = SLIDE, LAST_TILES = TILES;
  static constexpr bool TRANSPOSED = false, ROWS_TRANSPOSED = false;

  template <int LENGTH>
  struct Chain {
    int offsets[LENGTH], stack_bytes;
    u32 unit;

    template <int COUNT>
    static DEVICE constexpr int fragments() {
      return LENGTH * SHIFTS * (COUNT + SLIDE - 1);
    }

    template <int COUNT>
    DEVICE int address(int first, int k) const {
      constexpr int SPAN = COUNT + SLIDE - 1;
      return offsets[k / SPAN / SHIFTS] + (first + k % SPAN) * stack_bytes +
             k / SPAN % SHIFTS * int(sizeof(Unit));
    }

    template <int COUNT, int K, class Multiply>
    DEVICE void products(Multiply multiply) const {
      unrolled<0, SLIDE * STEP_TAPS>([&](auto i) INLINE {
        constexpr int SPAN = COUNT + SLIDE - 1, J = SLIDE - 1 - i.VALUE / STEP_TAPS,
                      TAP = i.VALUE % STEP_TAPS;
        constexpr int TILE = K % SPAN - J, STEP = K / SPAN / SHIFTS * SLIDE + J;
        if constexpr (0 <= TILE && TILE < COUNT && shift_of(TAP) == K / SPAN % SHIFTS)
          multiply(TILE * TILE_SUMS + (TAP + FIRST_PHASE) % MERGED_PHASES * N / 2,
                   unit + (STEP * STEP_TAPS + TAP) * PACKED_TAP, STEP == 0 && TAP < MERGED_PHASES);
      });
    }
  };

  DEVICE explicit TapWalk(const Params& p) {
    int cell = cell_of_column(p, position_of(p, lane_id() % 8, lane_id() & 8));
    foot = opaque(int((lane_id() / 16 * p.layout.slice_pitch + cell) * sizeof(Unit)));
    stack_bytes = sizeof(Unit) *
                  (STACK_AXIS == 3 ? int(p.layout.stack_pitch.value) : p.tiling.input.columns());
  }

  static DEVICE Pitches pitches() { return {N, 8, 2 * N}; }

  DEVICE void begin(const Ring& ring) { offsets = ring.offsets(), unit = ring.first_unit(); }

  template <int LENGTH>
  DEVICE Chain<LENGTH> next() {
    Chain<LENGTH> chain = {{}, stack_bytes, unit};
#pragma unroll
    for (int s = 0; s < LENGTH; ++s) chain.offsets[s] = foot + offsets[s * SLIDE];
    offsets += LENGTH * SLIDE, unit += LENGTH * SLIDE * STEP_TAPS * PACKED_TAP;
    return chain;
  }

 private:
  // The cells from the input of a step's first tap to that of this one.
  static DEVICE constexpr int shift_of(int tap) { return (tap + 1 - FIRST_PHASE) / 2; }
  static constexpr int SHIFTS = (STEP_TAPS - FIRST_PHASE) / 2 + 1;

  int foot, stack_bytes;
  const int* offsets;
  u32 unit;
};
