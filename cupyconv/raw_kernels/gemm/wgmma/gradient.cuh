// Lays out a tile of dy as wgmma reads it.
//
// Mostly a Stager brings it, and it lies in squares of eight units; see `Pitches`. With W_COPIES it
// is 16-bit and its rows are contiguous, so that it needs no stop in registers. A filter then has a
// line of 128 bytes for every four steps, and unit u of filter f lies at u ^ f % 8 in that. This
// *swizzle* keeps the banks apart both for the copies and for wgmma.
#pragma once
#include "ring.cuh"
#include "../weight_gradient.cuh"

constexpr u32 LINE = 128, LINE_UNITS = LINE / sizeof(Unit);

DEVICE Pitches gradient_pitches(const Layout& layout) {
  constexpr u32 SWIZZLED = 1 << 30;  // in the high half of a descriptor
  if (W_COPIES) return {1, 8 * LINE_UNITS | SWIZZLED, 0};
  return {u32(layout.depth_pitch), u32(layout.octet_pitch), u32(layout.plane_pitch)};
}

// `depth` is that of the Pitches.
DEVICE u32 unit_of_step(u32 step, u32 depth) {
  return W_COPIES ? step / 4 * ROWS * LINE_UNITS + step % 4 * 2 : step * 2 * depth;
}

// wgmma transposes 16-bit units as it reads. Wider words are transposed here: a unit of them is
// four positions of one filter.
DEVICE void put_gradient(const Params& p, Unit* units, int chunk, const Encoded& words) {
  const Layout& layout = p.layout;
  u32 position = take(chunk, p.tiling.output.pitch);
  units += chunk * OCTETS_PER_CHUNK * int(layout.octet_pitch);
#pragma unroll
  for (int plane = 0; plane < Format::PLANES; ++plane, units += layout.plane_pitch) {
    const u32* from = words[plane];
    if constexpr (STEP == 16) {
      units[position] = {{from[0], from[1], from[2], from[3]}};
      units[position + layout.octet_pitch] = {{from[4], from[5], from[6], from[7]}};
    } else {
      Unit* square = units + position / 4 * int(layout.depth_pitch);
#pragma unroll
      for (int filter = 0; filter < 8; ++filter) square[filter].words[position % 4] = from[filter];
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
    u32 byte = position * sizeof(W), first = buffer + byte / LINE * ROWS * LINE + byte % LINE;
    i64 offset = offset_of<0, 3, false, false>(patch, tile.first, CONSTANT, position);
    int present = exists(offset) ? filters : 0;
    const W* from = plus_bytes(dy, (present ? offset : 0) + filter * patch.channel_stride);
#pragma unroll 4
    for (; filter < ROWS; filter += step) {
      u32 to = (first ^ filter % 8u * u32(sizeof(Unit))) + filter * LINE;
      copy_async<WIDTH * sizeof(W)>(to, from, filter < present);
      from = plus_bytes(from, step * patch.channel_stride);
    }
  }
}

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
