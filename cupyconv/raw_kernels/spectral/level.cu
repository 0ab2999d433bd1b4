// Merges the notes of a bundle's blocks (x_notes), and brings its tiles (y) to the one scale that
// follows. If SCALED, each block has already divided its `chunk` cells by its own excess.
// On ordinary data it only writes the merged note.
#include "spectral/notes.cuh"

struct Params {
  Scalars scalars;
  Divisor parts;  // blocks that share a bundle
  Count first_bundle, first_note, notes;
  i64 cells, chunk;
};

NOTED_KERNEL(fft_level, THREADS) {
  Index bundle = blockIdx.x, part = take(bundle, p.parts);
  const u32* notes = x_notes + p.first_note + bundle * p.notes;
  u32 note = 0;
  bool unusual = false;
  for (Index i = threadIdx.x; i < p.notes; i += THREADS)
    note = merged(note, notes[i]), unusual |= excess_of(notes[i]) != 0;
  note = merged_in_block(note);
  if (part == 0 && threadIdx.x == 0) x_notes[p.first_bundle + bundle] = note;
  if (!(SCALED ? __syncthreads_or(unusual) : excess_of(note))) return;

  Y* tiles = y + bundle * p.cells;
  for (i64 i = i64(part) * THREADS + threadIdx.x; i < p.cells; i += p.parts.value * THREADS) {
    int done = SCALED ? excess_of(notes[i / p.chunk]) : 0;
    tiles[i] = times_power_of_two(tiles[i], done - excess_of(note));
  }
}
