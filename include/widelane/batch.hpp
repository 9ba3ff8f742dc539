// Coding many tensors at once in the caller's memory. On a GPU these calls only queue kernels: they
// allocate no device memory and never wait, so a CUDA graph can capture them. On the host the work
// is done when they return.
//
// The tensors of a call share a device. Frames, workspace, sizes and statuses must be memory that
// this device can address, which for a GPU includes pinned host memory. On a GPU, frames and the
// workspace must be aligned to 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "widelane/codec.hpp"
#include "widelane/frame.hpp"
#include "widelane/tensor.hpp"

namespace widelane {

enum class Status : std::int32_t {
  kOk = 0,
  kWrongHeader = 1,  ///< The header is damaged, or is not that of this codec, dtype and shape.
  kBadIndex = 2,     ///< A chunk lies outside the frame, or has an impossible length.
  kBadChecksum = 3,  ///< A chunk's bytes have changed.
  kBadChunk = 4,     ///< A chunk matches its checksum but breaks the format's rules.
};

/// Throws the FormatError that describes any status but kOk.
WIDELANE_API void check(Status status);

/// The workspace that encode_into() or decode_into() needs for these tensors. It depends on their
/// strides and alignment too.
WIDELANE_API std::size_t workspace_bytes(std::span<const TensorView> tensors, const Codec& codec);

/// Codes tensors[i] into frames[i], which must hold max_frame_bytes(), and leaves the frame's
/// length in sizes[i].
///
/// On a GPU, sizes[i] is -1 if the encoder gave up, and frames[i] is then not a valid frame. When
/// `lossless` codes floats, each thread block waits for the lengths of the chunks before its own.
/// It gives up after a few seconds of polling, so that a GPU which never runs those blocks does not
/// hang. The other tensors' frames and the CUDA context stay usable.
WIDELANE_API void encode_into(std::span<const TensorView> tensors, const Codec& codec,
                              std::span<const std::span<std::byte>> frames, std::int64_t* sizes,
                              std::span<std::byte> workspace, Stream stream = {});

/// Restores tensors[i] from frames[i], which may be longer than the frame that it holds. `codec` is
/// the one that wrote them. What cannot be restored is filled with NaN (zero if the dtype has none)
/// and sets statuses[i]. Success writes nothing there, so a failure stays until the caller clears
/// it.
WIDELANE_API void decode_into(std::span<const std::span<const std::byte>> frames,
                              const Codec& codec, std::span<const TensorView> tensors,
                              Status* statuses, std::span<std::byte> workspace, Stream stream = {});

/// The size of the digest of a tensor of this many bytes: 16 bytes for each 16 KiB, and at
/// least 16.
WIDELANE_API std::size_t digest_bytes(std::size_t tensor_bytes);

/// Writes digest_bytes() bytes to `out`, which tell whether a tensor has changed: compare them with
/// an earlier digest. They are the index that a raw frame of the tensor would have, with a 64-bit
/// checksum for each 16 KiB, and so depend on the dtype and shape too. The checksum detects
/// accidents, and is not cryptographic.
///
/// The tensor must be dense. It is read once and is not copied. On a GPU this queues one kernel,
/// and `out` must be aligned to 16 bytes.
WIDELANE_API void digest(const TensorView& dense_tensor, std::span<std::byte> out,
                         Stream stream = {});

}  // namespace widelane
