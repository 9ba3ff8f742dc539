// Writes a pack front to back, choosing for each piece the record that suits it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "files/archive.hpp"
#include "files/codec_choice.hpp"
#include "files/layout.hpp"
#include "files/output_file.hpp"
#include "files/pack_record.hpp"
#include "widelane/codec.hpp"

namespace widelane::files {

class PackWriter {
 public:
  PackWriter(OutputFile& output, const Origin& origin, const CodecChoice& choice);

  void begin_member(const Member& member, std::span<const std::byte> header);
  /// Takes the member's next bytes, a piece of `tensor`, and may leave them changed.
  void add_piece(std::span<std::byte> bytes, const Shape& shape, const TensorEntry& tensor);
  /// Takes the member's next bytes, which are not worth a frame.
  void add_bytes(std::span<const std::byte> bytes);
  /// Returns what the member's records hold, in order.
  std::vector<Extent> end_member();

  void finish();

 private:
  bool try_frame(std::span<std::byte> bytes, const Shape& shape, const TensorEntry& tensor);
  void flush_pool();
  void write_block(std::span<const std::byte> block, bool try_deflate);
  void write_record(RecordHead head, std::span<const std::byte> payload);

  OutputFile& output_;
  CodecChoice choice_;
  HeadChain chain_;
  bool is_folder_;
  /// Whether the current member's pooled bytes are deflated.
  bool deflates_ = false;
  /// The current member's size in the input, as a fraction of its uncompressed size.
  double input_share_ = 1;
  /// Bytes that are not worth a frame collect here, to share one record and its head.
  std::vector<std::byte> pool_;
  std::vector<Extent> extents_;
};

}  // namespace widelane::files
