#include "link/routes.hpp"

#include <algorithm>

#include "link/measure.hpp"
#include "link/pages.hpp"
#include "link/tuning.hpp"

namespace widelane {
namespace {

// A frame on a GPU cannot be cut into runs, since the host cannot read or mend its index.
constexpr u64 kUncut = u64{1} << 62;

Operands operands_of(std::vector<Item>& items) {
  auto operands = std::make_shared<std::vector<Operand>>();
  for (Item& item : items) operands->push_back(std::move(item.tensor));
  return operands;
}

Frame on_host(const Frame& frame) {
  if (!frame.device().is_cuda()) return frame;
  const auto bytes = std::make_shared<std::vector<std::byte>>(frame.size());
  frame.copy_to(*bytes);
  return Frame::view(*bytes, bytes);
}

Path path_of_move(const Transfer::State& transfer, Stream source_stream, Stream target_stream) {
  return {{transfer.source, source_stream},
          {transfer.target, target_stream},
          route_between(transfer.source, transfer.target),
          transfer.mode};
}

/// `sources` are encoded, or else the frames of `items` are read. Those go into `targets`, or else
/// become the transfer's result.
void add_coded(Transfer::State& transfer, const Path& path, const std::vector<Item>& items,
               const Operands& sources, const Operands& targets) {
  std::vector<FrameInfo> infos;
  std::vector<Frame> frames;
  std::vector<std::size_t> positions;
  u64 bytes = 0;
  for (const Item& item : items) {
    infos.push_back(item.info);
    positions.push_back(item.position);
    if (item.frame) frames.push_back(*item.frame);
    bytes += size_of(item.info.dtype, item.info.shape);
  }
  const Layout first = Layout::of(infos[0]);
  const bool is_move = sources && targets;
  const bool has_gpu_frames = !is_move && (sources ? transfer.target : transfer.source).is_cuda();
  // A queued transfer is one segment if it can be: that takes the fewest calls and the fewest turns
  // on a busy GPU, and frees the source soonest. The transfers around it keep the link busy.
  const bool is_one_segment = has_gpu_frames || (path.is_queued() && !is_move);
  const TransferKind kind = TransferKind::of(first, bytes, transfer.source, transfer.target,
                                             path.mode != Mode::kBlocking);
  const bool is_timed = !has_gpu_frames && wants_sample(kind);

  u64 depth = staging_limit(sources ? transfer.source : transfer.target) / 2;
  // A coder that is slower than the link would look like a stall, which no depth mends.
  if (!is_one_segment)
    depth = lesser(depth, depth_for(kind.source, kind.target, first.has_block_per_chunk()));
  if (link_tuning.depth > 0) depth = link_tuning.depth;
  // The overflow area is as large as the ring.
  if (is_move && kind.is_queued) depth = lesser<u64>(depth, pinned_memory().limit / 8);
  const auto make = [&](u64 tried) -> Stages {
    const bool is_paged = std::ranges::any_of(*(sources ? sources : targets),
                                              [](const Operand& each) { return !!each.blocks; });
    const PlanPtr plan =
        Plan::of(infos, {has_gpu_frames ? kUncut : tried, sources && !is_one_segment,
                         targets && !is_one_segment, is_paged});
    auto source =
        sources ? encoder(plan, sources, path, targets != nullptr) : frame_reader(plan, frames);
    if (targets) return {source, decoder(plan, targets, path, *source, !sources)};
    return {source,
            frame_writer(plan, transfer.target, [&transfer, positions](u32 index, Frame frame) {
              transfer.frames[positions[index]] = std::move(frame);
            })};
  };
  add_pipeline(transfer, path, {sources, targets},
               items.size() == 1 ? first.max_frame_bytes() : bytes, has_gpu_frames ? 0 : depth,
               make, is_timed ? std::optional(kind) : std::nullopt);
}

}  // namespace

std::string name_of(const char* verb, std::span<const TensorView> tensors, Device from, Device to) {
  const std::string what = tensors.size() == 1 ? describe(tensors[0].dtype, tensors[0].shape)
                                               : std::to_string(tensors.size()) + " tensors";
  return verb + (" " + what) + ", " + name_of(from) + " to " + name_of(to);
}

void require_fit(const FrameInfo& info, const TensorView& out) {
  if (out.dtype == info.dtype && out.shape == info.shape) return;
  throw Error("the frame holds " + describe(info.dtype, info.shape) + ", and the output is " +
              describe(out.dtype, out.shape));
}

void add_pipeline(Transfer::State& transfer, const Path& path,
                  const std::array<Operands, 2>& operands, u64 bytes, u64 depth,
                  const std::function<Stages(u64)>& make, std::optional<TransferKind> sample) {
  constexpr u64 kLeastDepth = 4 << 20;
  wait_for_staging(path, lesser(bytes, depth));
  const gpu::Scope scope(path.source.device.is_cuda() ? path.source.device : path.sink.device);
  Stages stages;
  std::unique_ptr<Pipeline> pipeline;
  while (!pipeline) {
    try {
      stages = make(depth);
      pipeline = std::make_unique<Pipeline>(path, stages.first, stages.second, bytes, sample);
    } catch (const OutOfMemory&) {
      stages = {};
      if (lesser(depth, bytes) <= kLeastDepth && !wait_for_oldest(path)) throw;
      if (lesser(depth, bytes) > kLeastDepth)
        depth = greater(lesser(depth, bytes) / 4, kLeastDepth);
    }
  }
  const auto hand_over = [](const Operands& from, Stage& to) {
    if (!from) return;
    for (Operand& operand : *from) std::ranges::move(operand.memory, std::back_inserter(to.memory));
  };
  hand_over(operands[0], *stages.first);
  hand_over(operands[1], *stages.second);
  transfer.add(std::move(pipeline));
}

void add_encoding(Transfer::State& transfer, std::vector<Item> items, Stream stream) {
  const DeviceStream source{transfer.source, stream};
  const Device target = transfer.target;
  std::vector<Item> on_gpu;
  for (Item& item : items) {
    if (source.device.is_cuda() && !item.info.codec.is_host_driven()) {
      on_gpu.push_back(std::move(item));
    } else {
      const Frame frame = encode_by_host(item, source);
      transfer.frames[item.position] = target.is_cuda() ? copy_to_gpu(frame, target) : frame;
    }
  }
  if (on_gpu.empty()) return;
  Path path{source, {}, Route::kLocal, transfer.mode};
  if (target != source.device) path.route = route_between(source.device, target);
  if (target != source.device && target.is_cuda()) path.sink = utility_stream(target);
  add_coded(transfer, path, on_gpu, operands_of(on_gpu), {});
}

void add_decoding(Transfer::State& transfer, std::vector<Item> items, Stream stream) {
  const DeviceStream sink{transfer.target, stream};
  const Device source = transfer.source;
  std::vector<Item> on_gpu;
  for (Item& item : items) {
    if (!item.frame) continue;
    if (sink.device.is_cuda() && !item.info.codec.is_host_driven()) {
      on_gpu.push_back(std::move(item));
      continue;
    }
    keep_damage(transfer,
                [&, frame = on_host(*item.frame)] { decode_by_host(frame, item.tensor, sink); });
  }
  if (on_gpu.empty()) return;
  Path path{{}, sink, Route::kLocal, transfer.mode};
  if (source != sink.device) path.route = route_between(source, sink.device);
  if (source != sink.device && source.is_cuda()) path.source = utility_stream(source);
  add_coded(transfer, path, on_gpu, {}, operands_of(on_gpu));
}

void add_coded_move(Transfer::State& transfer, std::vector<Item> sources, std::vector<Item> targets,
                    Stream source_stream, Stream target_stream) {
  if (sources.empty()) return;
  const Path path = path_of_move(transfer, source_stream, target_stream);
  add_coded(transfer, path, sources, operands_of(sources), operands_of(targets));
}

void add_plain_move(Transfer::State& transfer, std::vector<Item> sources, std::vector<Item> targets,
                    Stream source_stream, Stream target_stream) {
  if (sources.empty()) return;
  const Path path = path_of_move(transfer, source_stream, target_stream);
  std::vector<PlainCopy> copies;
  u64 bytes = 0;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const FrameInfo& info = sources[i].info;
    bytes += copies
                 .emplace_back(PlainCopy{targets[i].tensor.data, sources[i].tensor.data,
                                         size_of(info.dtype, info.shape)})
                 .bytes;
  }
  const Operands from = operands_of(sources);
  const Operands to = operands_of(targets);
  const auto write_back = [from, to](Stream stream) {
    for (const Operand& tensor : *to) {
      if (tensor.write_back) tensor.write_back(stream, nullptr);
    }
  };
  const bool is_on_host = !transfer.target.is_cuda();
  if (is_on_host && std::ranges::any_of(*to, [](const Operand& each) { return !!each.write_back; }))
    transfer.afterwards.emplace_back([write_back] { write_back({}); });
  add_pipeline(transfer, path, {from, to}, bytes, 0, [&](u64) -> Stages {
    return {std::make_shared<Source>(), plain_copier(copies, [=](Stream stream) {
              if (!is_on_host) write_back(stream);
            })};
  });
}

void keep_damage(Transfer::State& transfer, const std::function<void()>& decode) {
  try {
    decode();
  } catch (const FormatError&) {
    transfer.afterwards.emplace_back(
        [damage = std::current_exception()] { std::rethrow_exception(damage); });
  }
}

void copy_and_wait(const PlainCopy& copy, const DeviceStream& source, const DeviceStream& sink,
                   Route route) {
  const gpu::Scope scope(sink.device);
  Pipeline pipeline({source, sink, route, Mode::kBlocking}, std::make_shared<Source>(),
                    plain_copier({copy}, [](Stream) {}), copy.bytes);
  pipeline.start();
  pipeline.advance(Pipeline::Send::kAtOnce).synchronize();
}

Frame copy_to_gpu(const Frame& frame, Device device) {
  const DeviceStream sink = utility_stream(device);
  gpu::Memory memory = gpu::allocate(frame.size(), device, sink.stream, gpu::Lifetime::kLasting);
  copy_and_wait({memory.get(), frame.data(), frame.size()}, utility_stream(frame.device()), sink,
                route_between(frame.device(), device));
  return gpu_frame(frame.info(), std::move(memory), frame.size());
}

}  // namespace widelane
