// Which source, transport and sink serve each pair of places. Each call adds its work to a
// transfer.
#pragma once

#include "link/stages.hpp"
#include "link/transfer.hpp"

namespace widelane {

/// A tensor with the frame that it becomes, or comes from. The codec is settled.
struct Item {
  FrameInfo info;
  Operand tensor;
  /// For an encoding, the frame's place in the transfer's result.
  std::size_t position = 0;
  /// For a decoding.
  std::optional<Frame> frame{};
};

/// What a profiler shows for a transfer.
std::string name_of(const char* verb, std::span<const TensorView> tensors, Device from, Device to);
/// Throws unless a frame can be decoded into `out`.
void require_fit(const FrameInfo& info, const TensorView& out);

/// The tensors are on the transfer's source, and the frames land on its target.
void add_encoding(Transfer::State& transfer, std::vector<Item> items, Stream stream);
/// The frames are on the transfer's source, and the tensors on its target.
void add_decoding(Transfer::State& transfer, std::vector<Item> items, Stream stream);
/// From one GPU's tensors to another's, with no frames.
void add_coded_move(Transfer::State& transfer, std::vector<Item> sources, std::vector<Item> targets,
                    Stream source_stream, Stream target_stream);
/// The same without coding, and with at least one GPU.
void add_plain_move(Transfer::State& transfer, std::vector<Item> sources, std::vector<Item> targets,
                    Stream source_stream, Stream target_stream);

/// Starts a pipeline, which takes over the device memory of its operands. `make` is called with a
/// `depth`, and again with less if there is no room for that.
using Stages = std::pair<std::shared_ptr<Source>, std::shared_ptr<Sink>>;
void add_pipeline(Transfer::State& transfer, const Path& path,
                  const std::array<Operands, 2>& operands, u64 bytes, u64 depth,
                  const std::function<Stages(u64 depth)>& make,
                  std::optional<TransferKind> sample = {});

/// Runs decoding on the host. A damaged frame is the transfer's failure, and not the call's.
void keep_damage(Transfer::State& transfer, const std::function<void()>& decode);

void copy_and_wait(const PlainCopy& copy, const DeviceStream& source, const DeviceStream& sink,
                   Route route);

// These need no pipeline, and wait: see direct.cpp.

/// Nothing unless the frame is small enough for a kernel to write it into pinned memory.
std::optional<Frame> encode_directly(const FrameInfo& info, const TensorView& view, Stream on);
/// False unless a kernel can read the frame where it lies.
bool decode_directly(const Frame& frame, const TensorView& out, Stream on);
/// By the CPU, or by engines that it drives. The frames are in host memory.
Frame encode_by_host(const Item& item, const DeviceStream& stream);
void decode_by_host(const Frame& frame, const Operand& tensor, const DeviceStream& stream);

}  // namespace widelane
