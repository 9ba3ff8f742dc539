#include "collectives/schedule.hpp"

#include <algorithm>
#include <bit>

#include "collectives/piece_sizes.hpp"

namespace widelane::collectives {
namespace {

// With fewer rows, the codecs keep no statistics for each channel.
constexpr u64 kLeastPieceRows = 128;
// Longer rows are too few in a piece to be worth keeping whole.
constexpr u64 kLeastRowsInFullPiece = 16;

// The place of `rank` among the ranks other than `self`.
u32 index_among_others(u32 rank, u32 self) { return rank < self ? rank : rank - 1; }

}  // namespace

Cut::Cut(DType dtype, const Shape& shape, u32 shards, u64 piece_bytes) {
  const u64 element_bytes = size_of(dtype);
  const u64 bytes = size_of(dtype, shape);
  if (shape.size() > 1 && bytes > 0 &&
      shape.back() * element_bytes * kLeastRowsInFullPiece <= piece_bytes) {
    width = shape.back();
  }
  row_bytes = width * element_bytes;
  rows = bytes / row_bytes;
  // A step is a multiple of 16 bytes, so that an aligned tensor's pieces are aligned too.
  while (step_ * row_bytes % sizeof(Quad) != 0) step_ *= 2;
  const u64 wanted = std::max({ceil_div(rows, kWantedRounds * shards),
                               kLeastWantedPieceBytes / row_bytes, kLeastPieceRows});
  const u64 piece_rows = std::min(std::bit_ceil(wanted), piece_bytes / row_bytes) / step_ * step_;
  // Rounding down, where the limit allows it, keeps every piece at `wanted` or more.
  const u64 limit = piece_bytes / row_bytes / step_ * step_;
  pieces =
      shards * std::max({rows / (piece_rows * shards), ceil_div(rows, limit * shards), u64{1}});
}

u64 Cut::first_row(u64 piece) const {
  const u64 steps = ceil_div(rows, step_);
  return std::min(rows, (steps / pieces * piece + std::min(piece, steps % pieces)) * step_);
}

std::byte* Cut::piece_of(void* tensor, u64 piece) const {
  if (tensor == nullptr) return nullptr;
  return static_cast<std::byte*>(tensor) + first_row(piece) * row_bytes;
}

Shape Cut::shape_of(u64 piece_rows) const {
  if (width == 1) return {static_cast<std::int64_t>(piece_rows)};
  return {static_cast<std::int64_t>(piece_rows), static_cast<std::int64_t>(width)};
}

Combination Call::combination(Operator how, std::span<const std::byte* const> terms, u64 rows,
                              std::byte* out) const {
  Combination all{
      {}, static_cast<u32>(terms.size()), out, bytes_of(rows), dtype, how, traits_of(dtype).nan};
  std::ranges::copy(terms, all.terms);
  return all;
}

Schedule::Piece Schedule::piece(void* tensor, u64 index, void* lost) const {
  const Cut& cut = call_.cut;
  return {cut.piece_of(tensor, index), cut.rows_in(index), cut.piece_of(lost, index)};
}

Round& Schedule::scatter(const PieceOfRank& input, const PieceOfRank& output) {
  Round& round = call_.rounds.emplace_back();
  const Piece own = input(rank_);
  for (u32 rank = 0; rank < ranks_; ++rank) {
    const Piece sent = input(rank);
    if (rank != rank_ && sent.rows > 0)
      round.messages.push_back({sent.data, sent.rows, index_among_others(rank, rank_), sent.lost});
    if (own.rows > 0) {
      round.arrivals.push_back({rank, own.rows, index_among_others(rank_, rank), output(rank).data,
                                rank == rank_ ? own.data : nullptr});
    }
  }
  return round;
}

Round& Schedule::gather(const Piece& input, const PieceOfRank& output) {
  Round& round = call_.rounds.emplace_back();
  if (input.rows > 0) round.messages.push_back({input.data, input.rows, 0, input.lost});
  for (u32 rank = 0; rank < ranks_; ++rank) {
    const Piece to = output(rank);
    const bool is_here = rank == rank_ && !call_.codec.is_lossy();
    if (to.rows > 0)
      round.arrivals.push_back({rank, to.rows, 0, to.data, is_here ? input.data : nullptr});
  }
  return round;
}

void Schedule::all_reduce(void* input, void* output, void* lost) {
  const Cut& cut = call_.cut;
  if (ranks_ == 2) {
    // Each rank sends its whole tensor, and both add. That sends no more than shards would, and
    // codes each value only once.
    for (u64 i = 0; i < cut.pieces; ++i) {
      const Piece result = piece(output, i);
      Round& round = gather(piece(input, i, lost), [&](u32) { return result; });
      round.result = result.data;
      round.input_rows = cut.first_row(i + 1);
    }
    return;
  }
  // In each stretch of `ranks_` pieces, every rank sums one piece and then sends that sum to all.
  // The second step of a stretch follows the first step of a later one, so the link never idles.
  constexpr u64 kLag = kDepth / 2;
  const u64 stretches = cut.pieces / ranks_;
  std::vector<u32> summed_after;
  for (u64 k = 0; k < stretches + kLag; ++k) {
    if (k < stretches) {
      const Piece result = piece(output, k * ranks_ + rank_);
      Round& round = scatter([&](u32 rank) { return piece(input, k * ranks_ + rank, lost); },
                             [&](u32) { return result; });
      if (result.rows > 0) round.result = result.data;
      round.input_rows = cut.first_row((k + 1) * ranks_);
      summed_after.push_back(call_.rounds.size());
    }
    if (k >= kLag) {
      const auto sum_of = [&](u32 rank) { return piece(output, (k - kLag) * ranks_ + rank, lost); };
      gather(sum_of(rank_), sum_of).after = summed_after[k - kLag];
    }
  }
}

void Schedule::reduce_scatter(Tensors inputs, void* output) {
  for (u64 i = 0; i < call_.cut.pieces; ++i) {
    const Piece result = piece(output, i);
    scatter([&](u32 rank) { return piece(inputs[rank].data, i); }, [&](u32) { return result; })
        .result = result.data;
  }
}

void Schedule::all_gather(void* input, Tensors outputs) {
  for (u64 i = 0; i < call_.cut.pieces; ++i)
    gather(piece(input, i), [&](u32 rank) { return piece(outputs[rank].data, i); });
}

void Schedule::all_to_all(Tensors inputs, Tensors outputs) {
  for (u64 i = 0; i < call_.cut.pieces; ++i) {
    scatter([&](u32 rank) { return piece(inputs[rank].data, i); },
            [&](u32 rank) { return piece(outputs[rank].data, i); });
  }
}

void Schedule::broadcast(void* tensor, u32 root) {
  for (u64 i = 0; i < call_.cut.pieces; ++i) {
    const auto of = [&](u32 rank) { return rank == root ? piece(tensor, i) : Piece{}; };
    gather(of(rank_), of);
  }
}

void Schedule::send(void* tensor) {
  for (u64 i = 0; i < call_.cut.pieces; ++i) gather(piece(tensor, i), [](u32) { return Piece{}; });
}

void Schedule::receive(void* tensor, u32 from) {
  for (u64 i = 0; i < call_.cut.pieces; ++i)
    gather({}, [&](u32 rank) { return rank == from ? piece(tensor, i) : Piece{}; });
}

}  // namespace widelane::collectives
