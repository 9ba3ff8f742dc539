// The public calls on tensors. A blocking call is the same transfer as a queued one, waited for.
#include <cstring>

#include "link/routes.hpp"

namespace widelane {
namespace {

template <class List, class DeviceOf>
Device shared_device(const List& list, const char* what, DeviceOf device_of) {
  for (const auto& each : list) {
    if (const Device first = std::invoke(device_of, list[0]), own = std::invoke(device_of, each);
        own != first)
      throw Error(std::string("the ") + what + " of one transfer must share a device; got " +
                  name_of(first) + " and " + name_of(own));
  }
  return list.empty() ? Device::cpu() : std::invoke(device_of, list[0]);
}

void require_count(std::size_t count, const char* what, std::size_t tensors) {
  if (count != tensors)
    throw Error(std::to_string(tensors) + " tensors were given with " + std::to_string(count) +
                " " + what);
}

const Codec& codec_at(std::span<const Codec> codecs, std::size_t i) {
  return codecs[codecs.size() == 1 ? 0 : i];
}

StatePtr new_transfer(const char* verb, std::span<const TensorView> tensors, Mode mode,
                      Device source, Device target) {
  return std::make_shared<Transfer::State>(mode, source, target,
                                           [&] { return name_of(verb, tensors, source, target); });
}

Item item_to_read(const TensorView& tensor, FrameInfo info, Stream stream,
                  std::size_t position = 0) {
  Operand operand = Operand::reading(as_coded(tensor, info.codec), stream);
  return {std::move(info), std::move(operand), position};
}

Item item_to_write(const TensorView& tensor, const FrameInfo& info, Stream stream) {
  return {info, Operand::writing(as_coded(tensor, info.codec), stream)};
}

// The frames come after those that the transfer has.
void add_tensors(Transfer::State& transfer, std::span<const TensorView> tensors,
                 std::span<const Codec> codecs, Stream stream) {
  require_live(transfer.source, stream);
  if (transfer.target.is_cuda()) const gpu::Scope usable(transfer.target);
  const bool crosses = transfer.source.is_cuda() && transfer.target != transfer.source;
  std::vector<Item> items;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorView& tensor = tensors[i];
    validate_source(tensor);
    const Codec& asked = codec_at(codecs, i);
    const Codec codec =
        crosses ? choose_codec(asked, tensor, transfer.target, transfer.mode != Mode::kBlocking)
                : asked;
    items.push_back(item_to_read(tensor, frame_info(codec, tensor.dtype, tensor.shape), stream,
                                 transfer.frames.size()));
    transfer.frames.emplace_back();
  }
  add_encoding(transfer, std::move(items), stream);
}

void add_frames(Transfer::State& transfer, std::span<const Frame> frames,
                std::span<const TensorView> outs, Stream stream) {
  require_live(transfer.target, stream);
  std::vector<Item> items;
  for (std::size_t i = 0; i < frames.size(); ++i) {
    const FrameInfo& info = frames[i].info();
    validate_target(outs[i]);
    require_fit(info, outs[i]);
    items.emplace_back(item_to_write(outs[i], info, stream)).frame = frames[i];
    if (!transfer.target.is_cuda())
      prefer_huge_pages(items.back().tensor.data, size_of(info.dtype, info.shape));
  }
  add_decoding(transfer, std::move(items), stream);
}

Transfer encode_all(std::span<const TensorView> tensors, std::span<const Codec> codecs,
                    Device device, Stream stream, Mode mode) {
  if (codecs.size() != 1) require_count(codecs.size(), "codecs", tensors.size());
  const StatePtr transfer = new_transfer(
      "encode", tensors, mode, shared_device(tensors, "tensors", &TensorView::device), device);
  add_tensors(*transfer, tensors, codecs, stream);
  return publish(transfer);
}

Transfer decode_all(std::span<const Frame> frames, std::span<const TensorView> outs, Stream stream,
                    Mode mode) {
  require_count(frames.size(), "frames", outs.size());
  const StatePtr transfer =
      new_transfer("decode", outs, mode, shared_device(frames, "frames", &Frame::device),
                   shared_device(outs, "tensors", &TensorView::device));
  add_frames(*transfer, frames, outs, stream);
  return publish(transfer);
}

// The CPU, or an engine that it drives, codes at one end or both, so there is a frame on the host.
void add_move_by_frame(Transfer::State& transfer, const TensorView& source,
                       const TensorView& target, const Codec& codec, Stream source_stream,
                       Stream target_stream) {
  if (target.device.is_cuda() || !source.device.is_cuda() || transfer.mode != Mode::kQueued) {
    const Frame frame = encode(source, codec, Device::cpu(), source_stream);
    if (transfer.mode != Mode::kQueued || source.device.is_cuda())
      return decode(frame, target, target_stream);
    return add_frames(transfer, {&frame, 1}, {&target, 1}, target_stream);
  }
  const std::size_t position = transfer.frames.size();
  add_tensors(transfer, {&source, 1}, {&codec, 1}, source_stream);
  transfer.afterwards.emplace_back([&transfer, target, position] {
    if (const auto frame = std::exchange(transfer.frames[position], {}))
      decode(std::get<Frame>(*frame), target);
  });
}

Transfer move_all(std::span<const TensorView> sources, std::span<const TensorView> targets,
                  std::span<const Codec> codecs, Stream source_stream, Stream target_stream,
                  Mode mode) {
  require_count(targets.size(), "targets", sources.size());
  if (codecs.size() != 1) require_count(codecs.size(), "codecs", sources.size());
  const Device from = shared_device(sources, "sources", &TensorView::device);
  const Device to = shared_device(targets, "targets", &TensorView::device);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const TensorView &source = sources[i], &target = targets[i];
    validate_source(source);
    validate_target(target);
    if (source.dtype != target.dtype || source.shape != target.shape)
      throw Error("cannot move " + describe(source.dtype, source.shape) + " into " +
                  describe(target.dtype, target.shape));
    settle_codec(codec_at(codecs, i), source.dtype, source.shape);
  }
  require_live(from, source_stream);
  require_live(to, target_stream);

  const StatePtr transfer = new_transfer("move", sources, mode, from, to);
  const bool is_between_gpus = from.is_cuda() && to.is_cuda();
  struct {
    std::vector<Item> sources, targets;
  } coded, plain;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const TensorView &source = sources[i], &target = targets[i];
    Codec codec = codec_at(codecs, i);
    if (size_of(source.dtype, source.shape) == 0) continue;
    if (codec.is_host_driven() || (codec.is_lossy() && !is_between_gpus)) {
      add_move_by_frame(*transfer, source, target, codec, source_stream, target_stream);
      continue;
    }
    // The CPU codes more slowly than PCIe carries, and an exact codec's result is that of a copy.
    codec =
        is_between_gpus ? choose_codec(codec, source, to, mode != Mode::kBlocking) : Codec::raw();
    const FrameInfo info = frame_info(codec, source.dtype, source.shape);
    auto& items = codec.is_raw() ? plain : coded;
    items.sources.push_back(item_to_read(source, info, source_stream));
    items.targets.push_back(item_to_write(target, info, target_stream));
    if (from.is_cuda() || to.is_cuda()) continue;
    const Operand& out = items.targets.back().tensor;
    std::memmove(out.data, items.sources.back().tensor.data, size_of(info.dtype, info.shape));
    if (out.write_back) out.write_back({}, nullptr);
    items = {};
  }
  add_coded_move(*transfer, std::move(coded.sources), std::move(coded.targets), source_stream,
                 target_stream);
  add_plain_move(*transfer, std::move(plain.sources), std::move(plain.targets), source_stream,
                 target_stream);
  return publish(transfer);
}

}  // namespace

Frame encode(const TensorView& tensor, const Codec& codec, Device device, Stream stream) {
  Codec chosen = codec;
  if (tensor.device.is_cuda() && !device.is_cuda() && !codec.is_host_driven()) {
    validate_source(tensor);
    require_live(tensor.device, stream);
    chosen = choose_codec(codec, tensor, device, false);
    if (auto frame =
            encode_directly(frame_info(chosen, tensor.dtype, tensor.shape), tensor, stream))
      return *std::move(frame);
  }
  return encode_all({&tensor, 1}, {&chosen, 1}, device, stream, Mode::kBlocking).frame();
}

void decode(const Frame& frame, const TensorView& out, Stream stream) {
  if (out.device.is_cuda() && !frame.info().codec.is_host_driven()) {
    validate_target(out);
    require_fit(frame.info(), out);
    require_live(out.device, stream);
    if (decode_directly(frame, out, stream)) return;
  }
  decode_all({&frame, 1}, {&out, 1}, stream, Mode::kBlocking);
}

void move(const TensorView& source, const TensorView& target, const MoveOptions& options) {
  const bool is_plain = options.codec.is_auto() || options.codec.is_raw();
  const bool waits =
      !options.non_blocking || !(is_plain || (source.device.is_cuda() && target.device.is_cuda()));
  const Transfer transfer =
      move_all({&source, 1}, {&target, 1}, {&options.codec, 1}, options.source_stream,
               options.target_stream, waits ? Mode::kBlocking : Mode::kNonBlocking);
  if (waits) return;
  if (target.device.is_cuda()) {
    transfer.wait_on(target.device, options.target_stream);
  } else {
    transfer.wait_on(source.device, options.source_stream);
  }
  transfer.detach();
}

Transfer encode_async(std::span<const TensorView> tensors, std::span<const Codec> codecs,
                      Device device, Stream stream) {
  return encode_all(tensors, codecs, device, stream, Mode::kQueued);
}

Transfer decode_async(std::span<const Frame> frames, std::span<const TensorView> outs,
                      Stream stream) {
  return decode_all(frames, outs, stream, Mode::kQueued);
}

Transfer move_async(std::span<const TensorView> sources, std::span<const TensorView> targets,
                    std::span<const Codec> codecs, Stream source_stream, Stream target_stream) {
  return move_all(sources, targets, codecs, source_stream, target_stream, Mode::kQueued);
}

}  // namespace widelane
