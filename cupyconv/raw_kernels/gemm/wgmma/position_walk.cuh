// The weight gradient's walk over a tile's positions; see loop.cuh.
//
// To slide, it goes down a strip of the tile, one step wide and CHAIN high. A warp's tiles then
// come in groups of SLIDE, the taps along that axis, which meet the same row of x at different rows
// of dy.
#pragma once
#include "gradient.cuh"
#include "loop.cuh"

// The first of the two slots of this warp's fragment. A consumer's four warps take neighbouring
// groups, so that spare columns collect in the last consumer's last tiles.
DEVICE int first_slot(int tile) {
  int group = (warp_id() / 4 * (TILES / SLIDE) + tile / SLIDE) * 4 + warp_id() % 4;
  return 2 * (group * SLIDE + tile % SLIDE);
}

class PositionWalk {
 public:
  static constexpr int N = ROWS, GRAIN = SLIDE > 1 ? CHAIN : 1, LAST_TILES = TILES - SPARE_TILES;
  static constexpr bool TRANSPOSED = true, ROWS_TRANSPOSED = STEP == 16 && !W_COPIES;

  template <int LENGTH>
  struct Chain {
    static constexpr int STEPS = LENGTH * GRAIN;
    const int* octets;
    int offsets[STEPS + SLIDE - 1];
    u32 unit, step, strips, depth;

    template <int COUNT>
    static DEVICE constexpr int fragments() {
      return (STEPS + SLIDE - 1) * (COUNT / SLIDE);
    }

    template <int COUNT>
    DEVICE int address(int first, int k) const {
      return octets[first / SLIDE + k % (COUNT / SLIDE)] + offsets[k / (COUNT / SLIDE)];
    }

    template <int COUNT, int K, class Multiply>
    DEVICE void products(Multiply multiply) const {
      unrolled<0, SLIDE>([&](auto j) INLINE {
        constexpr int GROUPS = COUNT / SLIDE, TILE = K % GROUPS * SLIDE + j.VALUE,
                      ROW = K / GROUPS - j.VALUE;
        if constexpr (0 <= ROW && ROW < STEPS)
          multiply(TILE * TILE_SUMS, unit + unit_of_step(step + ROW * strips, depth), ROW == 0);
      });
    }
  };

  DEVICE PositionWalk(const Params& p, const Job& job) : p(p) {
#pragma unroll
    for (int group = 0; group < TILES / SLIDE; ++group) {
      int slot = first_slot(SLIDE * group) + lane_id() / 8 % 2;
      octets[group] = opaque(int(job.unit_of_octet(p, p.layout.slice_pitch, slot) * sizeof(Unit)));
    }
  }

  DEVICE Pitches pitches() const { return gradient_pitches(p.layout); }

  DEVICE void begin(const Ring& ring) {
    offsets = ring.offsets() + position_in_step(lane_id() / 16), unit = ring.first_unit();
    step = strip = 0;
  }

  template <int LENGTH>
  DEVICE Chain<LENGTH> next() {
    u32 strips = SLIDE > 1 ? u32(p.tiling.output.columns()) / STEP : 1, steps = LENGTH;
    Chain<LENGTH> chain = {octets, {}, unit, step, strips, pitches().depth};
    // Unless it may start within a swizzled line, its steps are always the same distances in.
    if (!W_COPIES || (SLIDE == 1 && LENGTH % 4 == 0))
      chain.unit += unit_of_step(step, chain.depth), chain.step = 0;
#pragma unroll
    for (int s = 0; s < LENGTH * GRAIN + SLIDE - 1; ++s)
      chain.offsets[s] = SLIDE > 1 ? offsets[0] + s * p.tiling.input.columns() * int(sizeof(Unit))
                                   : offsets[s * STEP];
    if (SLIDE > 1 && ++strip == strips) strip = 0, steps += (CHAIN - 1) * strips;
    offsets += steps * STEP, step += steps;
    return chain;
  }

 private:
  const Params& p;
  int octets[TILES / SLIDE];  // this lane's ldmatrix addresses, in bytes from the offsets
  const int* offsets;
  u32 unit, step, strip;
};
