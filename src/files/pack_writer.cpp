#include "files/pack_writer.hpp"

#include <zlib.h>

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "files/fields.hpp"
#include "files/piece.hpp"
#include "format/checksum.hpp"
#include "format/header.hpp"
#include "format/limits.hpp"
#include "widelane/link.hpp"

namespace widelane::files {
namespace {

/// Below this, a frame's header outweighs anything that a codec saves.
constexpr std::size_t kMinFramedBytes = 256;
/// An exact frame may be larger than its piece by one part in this many. A piece that would grow
/// more goes to `pool_` instead. That bounds a pack's growth without sending large random tensors
/// through deflate.
constexpr std::size_t kGrowthDivisor = 128;
/// A larger file in a model's folder is weights in some other format. Deflate would take minutes
/// over it, and save little.
constexpr std::size_t kMostDeflatedBytes = std::size_t{64} << 20;

static_assert(kMaxPieceBytes + kMaxPieceBytes / kGrowthDivisor <= kMaxPayloadBytes);

/// The lowest version that has the container, so that older releases read what they can.
std::uint32_t version_for(const Origin& origin) {
  return origin.container == Container::kFolder ? 2 : 1;
}

}  // namespace

PackWriter::PackWriter(OutputFile& output, const Origin& origin, const CodecChoice& choice)
    : output_(output),
      choice_(choice),
      chain_(version_for(origin)),
      is_folder_(origin.container == Container::kFolder) {
  const Codec& codec = choice.requested();
  output_.write(bytes_of(pack_preamble(version_for(origin))));
  FieldWriter fields;
  fields.u8(static_cast<std::uint8_t>(origin.container));
  fields.u8(stored_number(codec)).u8(stored_amount(codec));
  fields.u8(origin.opaque_dtype ? static_cast<std::uint8_t>(*origin.opaque_dtype) : kNoDType);
  fields.u64(origin.bytes);
  if (stores_bound(codec)) fields.u64(std::bit_cast<std::uint64_t>(codec.bound));
  write_record({.type = RecordType::kStart}, fields.bytes());
}

void PackWriter::begin_member(const Member& member, std::span<const std::byte> header) {
  const auto flags = static_cast<std::uint8_t>((member.deflated ? kZipDeflated : 0) |
                                               (member.utf8_name ? kZipUtf8Name : 0));
  write_record({.type = RecordType::kMember, .flags = flags},
               FieldWriter().u64(member.size).text(member.name).bytes());
  deflates_ = !choice_.requested().is_raw() && (!is_folder_ || member.size <= kMostDeflatedBytes);
  const bool shrank = member.deflated && member.zipped_bytes < member.size;
  input_share_ = shrank && !choice_.requested().is_raw()
                     ? static_cast<double>(member.zipped_bytes) / static_cast<double>(member.size)
                     : 1;
  // The header gets its own records, outside `pool_`, so that no tensor is charged for it.
  for (std::size_t at = 0; at < header.size(); at += kBlockBytes) {
    write_block(header.subspan(at, std::min(kBlockBytes, header.size() - at)), true);
  }
}

void PackWriter::add_piece(std::span<std::byte> bytes, const Shape& shape,
                           const TensorEntry& tensor) {
  if (bytes.size() >= kMinFramedBytes) {
    if (tensor.big_endian) swap_byte_order(bytes, tensor.dtype);
    if (try_frame(bytes, shape, tensor)) return;
    if (tensor.big_endian) swap_byte_order(bytes, tensor.dtype);
  }
  add_bytes(bytes);
}

void PackWriter::add_bytes(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const auto part = bytes.first(std::min(bytes.size(), kBlockBytes - pool_.size()));
    pool_.insert(pool_.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (pool_.size() == kBlockBytes) flush_pool();
  }
}

std::vector<Extent> PackWriter::end_member() {
  flush_pool();
  return std::exchange(extents_, {});
}

void PackWriter::finish() { write_record({.type = RecordType::kEnd}, {}); }

bool PackWriter::try_frame(std::span<std::byte> bytes, const Shape& shape,
                           const TensorEntry& tensor) {
  const Codec codec = choice_.codec_for(tensor);
  const Frame frame =
      encode(view_of(bytes, tensor.dtype, shape, tensor.fortran_order), codec, Device::cpu());
  // Deflate finds repeats and the codecs do not, so the frame is compared with the piece's size in
  // a compressed npz. If the frame is larger, the piece goes to `pool_` and is deflated again.
  const auto before = static_cast<std::size_t>(input_share_ * static_cast<double>(bytes.size()));
  const std::size_t allowed = before + (codec.is_lossy() ? 0 : before / kGrowthDivisor);
  // A frame costs its own head, and one more because it splits the pooled bytes into two records.
  if (frame.size() + 2 * kHeadBytes > allowed) return false;

  flush_pool();
  const auto flags = static_cast<std::uint8_t>((codec.is_lossy() ? kLossy : 0) |
                                               (tensor.big_endian ? kBigEndian : 0) |
                                               (tensor.fortran_order ? kFortranOrder : 0));
  write_record({.type = RecordType::kFrame, .flags = flags, .content_bytes = bytes.size()},
               {frame.data(), frame.size()});
  return true;
}

void PackWriter::flush_pool() {
  if (!pool_.empty()) write_block(pool_, deflates_);
  pool_.clear();
}

void PackWriter::write_block(std::span<const std::byte> block, bool try_deflate) {
  if (try_deflate) {
    // With no more room than this, zlib succeeds only if it saves something.
    std::vector<std::byte> deflated(block.size() - 1);
    uLongf size = deflated.size();
    const int result = compress(reinterpret_cast<Bytef*>(deflated.data()), &size,
                                reinterpret_cast<const Bytef*>(block.data()), block.size());
    if (result == Z_MEM_ERROR) throw std::bad_alloc();
    if (result == Z_OK) {
      return write_record({.type = RecordType::kDeflated, .content_bytes = block.size()},
                          std::span(deflated).first(size));
    }
  }
  write_record({.type = RecordType::kStored, .content_bytes = block.size()}, block);
}

void PackWriter::write_record(RecordHead head, std::span<const std::byte> payload) {
  head.payload_bytes = payload.size();
  head.payload_checksum = checksum(payload);
  output_.write(bytes_of(chain_.seal(head)));
  output_.write(payload);
  if (head.has_content()) extents_.push_back(extent_of(head));
}

}  // namespace widelane::files
