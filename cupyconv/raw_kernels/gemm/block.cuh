// The shape of a block, and who does what in it.
//
// A block holds ROWS x COLUMNS sums. Rows are always filters. Columns are output positions in a
// correlation, and (tap, channel) pairs in a weight gradient. Each warp owns 16 * ROW_TILES rows
// and 8 * COLUMN_TILES columns.
//
// Operands wait in SLICES slices of shared memory, and a *cell* is one unit at the same place in
// every slice. Consecutive cells fall in different banks, so ldmatrix may start at any cell:
// moving to another tap is a mere change of address.
#pragma once
#include "../formats.cuh"

constexpr int WARPS = ROW_WARPS * COLUMN_WARPS, THREADS = 32 * WARPS;  // those that hold sums
constexpr int ROWS = 16 * ROW_TILES * ROW_WARPS, COLUMNS = 8 * COLUMN_TILES * COLUMN_WARPS;

// With mma.sync the same threads stage the operands. With wgmma, TEAMS further warpgroups do.
constexpr bool WGMMA = TEAMS > 0;
constexpr int STAGERS = WGMMA ? 128 : THREADS;

DEVICE int stager_id() { return WGMMA ? (threadIdx.x - THREADS) % STAGERS : threadIdx.x; }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE int first_row_of_warp() {
  return ROW_WARPS > 1 ? warp_id() / COLUMN_WARPS * ROW_TILES * 16 : 0;
}
DEVICE int first_column_of_warp() { return warp_id() % COLUMN_WARPS * COLUMN_TILES * 8; }
