// Every collective is a list of rounds. In a round each rank puts messages in one slot of its
// outbox, and reads messages from the same slot of the others. A message is a piece of a tensor: a
// run of its rows, raw or as a frame. Nothing here depends on where the tensors are.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "collectives/control.hpp"
#include "collectives/reduce.hpp"
#include "format/layout.hpp"

namespace widelane::collectives {

struct Message {
  std::byte* data;
  u64 rows;
  u32 part;  ///< Of the slot.
  /// If not null, receives the data minus what its frame decodes to.
  std::byte* lost = nullptr;
};

/// One rank's contribution to a round. This rank's own is read from its own frame if the codec is
/// lossy and others get that frame too, so that all ranks see the same values.
struct Arrival {
  u32 from;
  u64 rows;
  u32 part;
  /// Where it goes, unless the round combines its arrivals.
  std::byte* to = nullptr;
  /// If not null, it is here already and in no slot.
  const std::byte* own = nullptr;
};

struct Round {
  std::vector<Message> messages;
  /// In rank order.
  std::vector<Arrival> arrivals;
  /// If not null, the arrivals are combined into it.
  std::byte* result = nullptr;
  /// This many rounds must be over before its messages hold their data.
  u32 after = 0;
  /// The input's rows up to here are read by this round or by earlier ones.
  u64 input_rows = 0;
};

/// How a tensor is seen as rows, and cut into pieces.
class Cut {
 public:
  /// The number of pieces is a multiple of `shards`. Some may be empty.
  Cut(DType dtype, const Shape& shape, u32 shards, u64 piece_bytes);

  [[nodiscard]] u64 first_row(u64 piece) const;
  [[nodiscard]] u64 rows_in(u64 piece) const { return first_row(piece + 1) - first_row(piece); }
  [[nodiscard]] std::byte* piece_of(void* tensor, u64 piece) const;
  [[nodiscard]] Shape shape_of(u64 piece_rows) const;

  /// The elements in a row: those along the last axis, or 1 if the tensor is taken as flat.
  u64 width = 1;
  u64 row_bytes, rows, pieces;

 private:
  /// Pieces start at multiples of this many rows.
  u64 step_ = 1;
};

/// A call that all its ranks have agreed on, or will fail to.
struct Call {
  Device device;
  Stream stream;
  bool is_blocking;
  DType dtype;
  Operator op;
  Codec codec;
  Cut cut;
  Signature signature;
  /// The layout of a frame for each number of rows. It is empty if the messages are raw.
  std::map<u64, Layout> layouts{};
  std::vector<Round> rounds{};
  /// What must be filled with NaN if the call fails.
  std::vector<std::span<std::byte>> outputs{};
  /// As AllReduceHooks::produce, but it counts the cut's rows.
  std::function<void(u64 rows)> produce{};

  [[nodiscard]] bool is_raw() const { return layouts.empty(); }
  /// Whether a frame's length is known only once it has been encoded.
  [[nodiscard]] bool has_varying_lengths() const {
    return !is_raw() && !layouts.begin()->second.knows_size();
  }
  [[nodiscard]] u64 bytes_of(u64 rows) const { return rows * cut.row_bytes; }
  /// Calls with the same value here are likely to compress alike. It is under 64.
  [[nodiscard]] u32 history() const {
    return 2 * static_cast<u32>(dtype) + (codec.is_lossy() ? 1 : 0);
  }
  /// Combines `terms` of `rows` rows.
  [[nodiscard]] Combination combination(Operator how, std::span<const std::byte* const> terms,
                                        u64 rows, std::byte* out) const;
};

/// Lists one rank's rounds.
class Schedule {
 public:
  using Tensors = std::span<const TensorView>;

  Schedule(Call& call, u32 rank, u32 ranks) : call_(call), rank_(rank), ranks_(ranks) {}

  /// The shards that all_reduce() needs its cut to have.
  static u32 shards_for_all_reduce(u32 ranks) { return ranks == 2 ? 1 : ranks; }

  void all_reduce(void* input, void* output, void* lost);
  void reduce_scatter(Tensors inputs, void* output);
  void all_gather(void* input, Tensors outputs);
  void all_to_all(Tensors inputs, Tensors outputs);
  void broadcast(void* tensor, u32 root);
  void send(void* tensor);
  void receive(void* tensor, u32 from);

 private:
  struct Piece {
    std::byte* data;
    u64 rows;
    std::byte* lost = nullptr;
  };
  using PieceOfRank = std::function<Piece(u32 rank)>;

  [[nodiscard]] Piece piece(void* tensor, u64 index, void* lost = nullptr) const;
  /// Adds a round in which this rank sends each other rank a piece of its own.
  Round& scatter(const PieceOfRank& input, const PieceOfRank& output);
  /// Adds a round in which it sends one piece to all.
  Round& gather(const Piece& input, const PieceOfRank& output);

  Call& call_;
  u32 rank_, ranks_;
};

}  // namespace widelane::collectives
