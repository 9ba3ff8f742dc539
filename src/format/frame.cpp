#include "widelane/frame.hpp"

#include <string>

#include "core/gpu.hpp"
#include "format/layout.hpp"

namespace widelane {
namespace {

// Returns the frame's length according to its index.
u64 walk_index(const Layout& layout, const std::byte* frame) {
  u64 start = layout.index_end();
  for (u32 chunk = 0; chunk < layout.chunks; ++chunk) {
    const u64 end = layout.entry_in(frame, chunk).end;
    const u64 length = end - start;
    const u64 most = layout.max_bytes(chunk, 1);
    if (layout.knows_size() ? length != most : length > most || length % sizeof(Quad) != 0) {
      throw FormatError("the frame's index is damaged: chunk " + std::to_string(chunk) +
                        " has an impossible length");
    }
    start = end;
  }
  // Nearly every tile holds numbers, so its chunk takes at least 16 bytes. Checking that bounds
  // what a forged header can make a reader allocate. Video chunks are padded so that they have such
  // a bound too.
  const u64 expansion =
      layout.coder == Coder::kClips ? kMostExpansion : layout.chunk_bytes / sizeof(Quad);
  if ((start - layout.index_end()) * expansion < layout.tensor_bytes && !layout.knows_size()) {
    throw FormatError("the frame's index is damaged: its chunks are too short for the tensor");
  }
  return start;
}

}  // namespace

Frame Frame::view(std::span<const std::byte> bytes, std::shared_ptr<const void> owner) {
  FrameInfo info = read_header(bytes);
  const Layout layout = Layout::of(info);
  const u64 length =
      bytes.size() < layout.index_end() ? layout.index_end() : walk_index(layout, bytes.data());
  if (bytes.size() < length) {
    throw FormatError("the frame is truncated: " + describe(info.dtype, info.shape) +
                      " needs at least " + std::to_string(length) + " bytes, and there are " +
                      std::to_string(bytes.size()));
  }
  if (bytes.size() > length) {
    throw FormatError("the frame is followed by " + std::to_string(bytes.size() - length) +
                      " bytes that are not part of it");
  }
  return {std::move(info), Device::cpu(), bytes, std::move(owner)};
}

double Frame::ratio() const {
  return static_cast<double>(size_of(info_.dtype, info_.shape)) / static_cast<double>(size());
}

void Frame::copy_to(std::span<std::byte> host) const {
  if (host.size() < size()) {
    throw Error("a frame of " + std::to_string(size()) + " bytes does not fit in " +
                std::to_string(host.size()));
  }
  if (!device_.is_cuda()) {
    std::memcpy(host.data(), data(), size());
    return;
  }
  const gpu::Scope scope(device_);
  gpu::copy(host.data(), data(), size(), {});
  gpu::synchronize(Stream{});
}

}  // namespace widelane
