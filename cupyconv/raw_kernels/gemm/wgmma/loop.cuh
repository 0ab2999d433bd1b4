// The wgmma main loop, for all three passes.
//
// wgmma takes one operand from registers. That is the patch, which ldmatrix gathers, so a tile may
// have any shape and a tap is a change of address. So the block's columns are the instruction's
// rows, sixteen for each warp, and the block's ROWS are its columns, read from shared memory.
#pragma once
#include "../sums.cuh"
#include "ring.cuh"

// TRANSPOSED: the sum runs over cells, not over the channels within a cell.
// Step s moves the patch's fragments to the offset of its slide, which are OFFSET_STEP apart.
// Shared memory is the limit unless there are many rows. So SLIDE neighbouring steps may be a
// *slide*: each moves the fragments on by one, which are then gathered once for all of those steps.
template <bool TRANSPOSED, int OFFSET_STEP>
class WgmmaLoop {
 public:
  static constexpr int TILES = COLUMN_TILES / 2, TILE_SUMS = ROWS / 2;

  int gathered[TILES + SLIDE - 1];  // this lane's ldmatrix addresses, in bytes from the offsets
  Sums sums;

  DEVICE WgmmaLoop(const Layout& layout, Retired& retired) : sums(retired), layout(layout) {}

  // Multiplies the ring's next stage. This lane's offsets begin at `first_offset`.
  DEVICE void consume(Ring& ring, int first_offset) {
    int steps = u32(ring.wait_until_full()) / SLIDE;
#ifdef NO_MMA
    steps = 0;
#endif
    Place place = {ring.offsets() + first_offset, shared_address(ring.units()) / 16};
#pragma unroll 1
    for (; steps >= SLIDES; steps -= SLIDES) chain<SLIDES>(place);
    if (TAIL) {
#pragma unroll 1
      for (; SLIDES > 4 && steps >= 4; steps -= 4) chain<4>(place);
      if (SLIDES > 2 && steps & 2) chain<2>(place);
      if (SLIDES > 1 && steps & 1) chain<1>(place);
    }
    ring.give_back();
    ring.advance();
    sums.retire_if_due();
  }

  // Writes the warp's sums into the block's tile.
  template <class Tile>
  DEVICE void spill(Tile& tile) const {
    int row = lane_id() % 4 * 2, column = first_column_of_warp() + lane_id() / 4;
#pragma unroll
    for (int i = 0; i < SUMS; ++i)
      tile(row + i % TILE_SUMS / 4 * 8 + i % 2, column + i / TILE_SUMS * 16 + i % 4 / 2 * 8) = sums.total(i);
  }

 private:
  static constexpr int SLIDES = CHAIN / SLIDE;  // in a chain

  struct Place {
    const int* offsets;
    u32 unit;  // of the rows' operand
  };

  const Layout& layout;

  // The weight gradient's layout follows its tile, and that of packed filters is fixed.
  DEVICE u32 depth_pitch() const { return TRANSPOSED ? u32(layout.depth_pitch) : ROWS; }
  DEVICE u32 octet_pitch() const { return TRANSPOSED ? u32(layout.octet_pitch) : 8; }
  DEVICE u32 plane_pitch() const { return TRANSPOSED ? u32(layout.plane_pitch) : 2 * ROWS; }
  DEVICE u32 step_pitch() const { return TRANSPOSED ? 2 * depth_pitch() : SLICES * ROWS; }

  DEVICE u64 descriptor(u32 unit) const {
    return u64(octet_pitch()) << 32 | (unit + (depth_pitch() << 16));
  }

  // Issues one plane of LENGTH steps on COUNT tiles. While a batch runs, the next one is gathered.
  template <int LENGTH, int COUNT, int PLANE>
  DEVICE void issue(Sum* into, const int* tiles, const int (&offsets)[LENGTH], u32 unit,
                    bool adds) const {
    using T = Either<PLANE == 0, Operand, Bfloat>;
    int plane = PLANE * 2 * sizeof(Unit) * int(layout.slice_pitch);
    constexpr int SPAN = COUNT + SLIDE - 1;  // the fragments of a slide
#pragma unroll
    for (int first = 0; first < LENGTH * SPAN; first += BATCH_SIZE) {
      u32 a[BATCH_SIZE][4];
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * SPAN); ++k)
        load_matrices<4, TRANSPOSED>(a[k - first], tiles[k % SPAN] + offsets[k / SPAN] + plane);
      open_products();
#pragma unroll
      for (int k = first; k < smaller(first + BATCH_SIZE, LENGTH * SPAN); ++k)
#pragma unroll
        for (int j = SLIDE - 1; j >= 0; --j) {
          int tile = k % SPAN - j, step = k / SPAN * SLIDE + j;
          if (tile < 0 || tile >= COUNT) continue;
          wgmma<T, ROWS, TRANSPOSED && sizeof(Operand) == 2>(
              into + tile * TILE_SUMS, a[k - first],
              descriptor(unit + PLANE * plane_pitch() + step * step_pitch()), adds || step > 0);
        }
      close_products();
      wait_for_products<PENDING_BATCHES>();
    }
  }

  template <int COUNT>
  static DEVICE void settle(Sum* into) {
    wait_for_products<0>();
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) pin(into[i]);
  }

  // Short chains take a few tiles at a time, which leaves room for a second set of sums. The small
  // products come first, so that they are not cut short by the large ones.
  template <int COUNT, int LENGTH>
  DEVICE void short_chain(int first, const int (&offsets)[LENGTH], u32 unit) {
    Sum fresh[COUNT * TILE_SUMS];
    issue<LENGTH, COUNT, 1>(fresh, gathered + first, offsets, unit, false);
    issue<LENGTH, COUNT, 0>(fresh, gathered + first, offsets, unit, true);
    settle<COUNT>(fresh);
#pragma unroll
    for (int i = 0; i < COUNT * TILE_SUMS; ++i) {
      sums.recent[first * TILE_SUMS + i] += fresh[i];
      pin(sums.recent[first * TILE_SUMS + i]);
    }
  }

  template <int LENGTH>
  DEVICE void chain(Place& place) {
    int offsets[LENGTH];
#pragma unroll
    for (int s = 0; s < LENGTH; ++s) offsets[s] = place.offsets[s * OFFSET_STEP];
    if constexpr (SHORT_CHAINS) {
      constexpr int WHOLE = TILES / AT_ONCE * AT_ONCE;
#pragma unroll
      for (int first = 0; first < WHOLE; first += AT_ONCE)
        short_chain<AT_ONCE>(first, offsets, place.unit);
      if constexpr (WHOLE < TILES) short_chain<TILES - WHOLE>(WHOLE, offsets, place.unit);
    } else {
      issue<LENGTH, TILES, 0>(sums.recent, gathered, offsets, place.unit, true);
      settle<TILES>(sums.recent);
    }
    place.offsets += LENGTH * OFFSET_STEP, place.unit += LENGTH * SLIDE * step_pitch();
    sums.count_chain();
  }
};
