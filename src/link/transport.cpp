#include "link/transport.hpp"

#include <algorithm>
#include <cmath>

#include "link/tuning.hpp"

namespace widelane {

// The second hop trails the first by one piece, and every piece costs a gap between copies. The
// sum of the two is least where a piece is the geometric mean of the whole and the gap.
Transport::Transport(Route route, u64 bytes) : route_(route) {
  if (route != Route::kStaged) return;
  const auto best = static_cast<u64>(
      std::sqrt(static_cast<double>(bytes) * static_cast<double>(link_tuning.copy_gap)));
  piece_bytes_ =
      pad_for_copy(1 + std::min<u64>({2 * best > bytes ? bytes : best, link_tuning.most_piece,
                                      pinned_memory().limit / (u64{4} * kPieces)}));
  overlaps_ = bytes > piece_bytes_;
  ring_ = PinnedBlock(kPieces * piece_bytes_);
}

void Transport::copy(std::byte* to, const std::byte* from, u64 bytes) {
  constexpr u64 kLeastWorthAligning = 1 << 20;
  if (bytes == 0) return;
  carried_ += bytes;
  const gpu::Scope scope(writer.device);
  if (route_ == Route::kPeer) {
    gpu::copy_peer(to, writer.device, from, source_device, bytes, writer.stream);
  } else if (route_ == Route::kStaged) {
    const u64 even = pad_for_copy(ceil_div(bytes, ceil_div(bytes, piece_bytes_)));
    for (u64 at = 0; at < bytes; at += even)
      copy_through_host(to + at, from + at, lesser(even, bytes - at));
  } else {
    const u64 skew = misalignment(route_ == Route::kToHost ? to : from);
    const u64 head =
        route_ == Route::kLocal || bytes < kLeastWorthAligning ? 0 : -skew % kCopyAlignment;
    gpu::copy(to, from, head, writer.stream);
    gpu::copy(to + head, from + head, bytes - head, writer.stream);
  }
}

void Transport::copy_through_host(std::byte* to, const std::byte* from, u64 bytes) {
  const u32 slot = pieces_++ % kPieces;
  std::byte* via = ring_.data() + slot * piece_bytes_;
  {
    const gpu::Scope scope(reader.device);
    uploaded_[slot].precede(reader);
    gpu::copy(via, from, bytes, reader.stream);
  }
  follow(writer, reader);
  gpu::copy(to, via, bytes, writer.stream);
  uploaded_[slot] = StreamEvent(writer);
}

}  // namespace widelane
