// Lays out a tile of dy as wgmma reads it.
//
// Where a unit is eight filters of one position, units lie in squares, which wgmma transposes. It
// can do that only for 16-bit types. Otherwise a unit is neighbouring positions of one filter, and
// the layout is SWIZZLED: a filter has a line of 128 bytes for every four steps, and unit u of
// filter f lies at u ^ f % 8 in it. That keeps the banks apart both for stores and for wgmma.
#pragma once
#include "ring.cuh"
#include "../weight_gradient.cuh"

constexpr bool SWIZZLED = STEP == 8 || W_COPIES;
constexpr u32 LINE = 128;

DEVICE Pitches gradient_pitches(const Layout& layout) {
  constexpr u32 SWIZZLE_128_BYTES = 1 << 30;  // in the high half of a descriptor
  if (SWIZZLED) return {1, 8 * LINE / sizeof(Unit) | SWIZZLE_128_BYTES, u32(layout.plane_pitch)};
  return {8, u32(layout.octet_pitch), u32(layout.plane_pitch)};
}

// In bytes: the first filter's value at a position, if SWIZZLED.
DEVICE u32 place_of(u32 position) {
  constexpr u32 SIZE = 32 / STEP, PER_LINE = LINE / SIZE;
  return position / PER_LINE * ROWS * LINE + position % PER_LINE * SIZE;
}

// And from that, another filter's.
DEVICE u32 place_of(u32 first, u32 filter) {
  return (first ^ filter % 8 * u32(sizeof(Unit))) + filter * LINE;
}

DEVICE u32 unit_of_step(u32 step) {
  return SWIZZLED ? step / 4 * (ROWS * LINE / u32(sizeof(Unit))) + step % 4 * 2 : step * STEP;
}

// The `put` of a Stager.
DEVICE void put_gradient(const Params& p, Unit* units, int chunk, const Encoded& words) {
  const Layout& layout = p.layout;
  u32 position = take(chunk, p.tiling.output.pitch);
  units += chunk * (SWIZZLED ? 8 * LINE / sizeof(Unit) : 2 * int(layout.octet_pitch));
#pragma unroll
  for (int plane = 0; plane < Format::PLANES; ++plane, units += layout.plane_pitch) {
    const u32* from = words[plane];
    if constexpr (SWIZZLED) {
#pragma unroll
      for (int filter = 0; filter < 8; ++filter)
        *plus_bytes(units->words, place_of(place_of(position), filter)) = from[filter];
    } else {
      units[position] = {{from[0], from[1], from[2], from[3]}};
      units[position + layout.octet_pitch] = {{from[4], from[5], from[6], from[7]}};
    }
  }
}

// A thread takes WIDTH positions, for every so-many-th filter.
template <int WIDTH>
DEVICE void copy_pieces(const Params& p, const Tile& tile, const W* dy, int filters, u32 buffer) {
  const Patch& patch = p.tiling.output;
  int pieces = u32(patch.cells) / WIDTH, step = larger(STAGERS / u32(pieces), 1u);
#pragma unroll 1
  for (u32 item = stager_id(); item < pieces * step; item += STAGERS) {
    int filter = item / pieces, position = item % pieces * WIDTH;
    u32 first = buffer + place_of(position);
    i64 offset = offset_of<0, 3, false, false>(patch, tile.first, CONSTANT, position);
    int present = exists(offset) ? filters : 0;
    const W* from = plus_bytes(dy, (present ? offset : 0) + filter * patch.channel_stride);
#pragma unroll 4
    for (; filter < ROWS; filter += step) {
      copy_async<WIDTH * sizeof(W)>(place_of(first, filter), from, filter < present);
      from = plus_bytes(from, step * patch.channel_stride);
    }
  }
}

// With W_COPIES, dy is 16-bit and its rows are contiguous. It then needs no stop in registers.
// wait_for_copies() ends this.
DEVICE void copy_gradient(const Params& p, const Job& job, const Tile& tile, const W* dy,
                          u32 buffer) {
  if constexpr (sizeof(W) == 2) {
    dy += p.dy.at(0, job.group, job.filter);
    if (p.layout.copy_width == 8) copy_pieces<8>(p, tile, dy, job.filters, buffer);
    else if (p.layout.copy_width == 4) copy_pieces<4>(p, tile, dy, job.filters, buffer);
    else copy_pieces<2>(p, tile, dy, job.filters, buffer);
  }
}
