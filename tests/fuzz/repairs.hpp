// Makes the checksums of a mutated file right again, as far as its structure can still be followed,
// so that the mutation reaches the code behind them.
#pragma once

#include <cstddef>
#include <span>

namespace widelane::fuzzing {

using Mutant = std::span<std::byte>;

void repair_frame(Mutant frame);
void repair_kv_frame(Mutant frame);
void repair_pack(Mutant pack);
void repair_chunk(Mutant chunk);
void repair_journal(Mutant journal);
/// For a file that ends in the checksum of all else.
void repair_end(Mutant file);

}  // namespace widelane::fuzzing
