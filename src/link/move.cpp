// move(): a tensor from one place to another, with no frame left behind.
#include "link/choice.hpp"
#include "link/dense.hpp"
#include "link/survey.hpp"
#include "link/transit.hpp"

namespace widelane {
namespace {

void move_between_gpus(const TensorView& source, const TensorView& target,
                       const MoveOptions& options) {
  const FrameInfo info =
      frame_info(choose_codec(options.codec, source, target.device), source.dtype, source.shape);
  const Crossing crossing{uses_peer(source.device, target.device), !options.non_blocking};
  const Dense from(as_coded(source, info.codec), options.source_stream);
  const Dense to(as_coded(target, info.codec), options.target_stream);
  move_between(Layout::of(info), {from.read(), source.device, options.source_stream},
               {to.data(), target.device, options.target_stream}, crossing);
  to.write_back();
  if (to.is_copy() && crossing.wait) {
    const gpu::Scope scope(target.device);
    gpu::synchronize(options.target_stream);
  }
}

// At least one end is the host.
void copy_plainly(const TensorView& source, const TensorView& target, u64 bytes,
                  const MoveOptions& options) {
  const bool outward = source.device.is_cuda();
  const Device device = outward ? source.device : target.device;
  const Stream stream = outward ? options.source_stream : options.target_stream;
  const Dense from(source, stream);
  const Dense to(target, stream);
  if (!device.is_cuda()) {
    if (bytes > 0) std::memmove(to.data(), from.read(), bytes);
    return to.write_back();
  }
  const gpu::Scope scope(device);
  gpu::copy(to.data(), from.read(), bytes, stream);
  if (!outward) to.write_back();
  if (!options.non_blocking || (outward ? to : from).is_copy()) gpu::synchronize(stream);
  if (outward) to.write_back();
}

}  // namespace

void move(const TensorView& source, const TensorView& target, const MoveOptions& options) {
  const u64 bytes = validate_source(source);
  validate_target(target);
  if (source.dtype != target.dtype || source.shape != target.shape) {
    throw Error("cannot move " + describe(source.dtype, source.shape) + " into " +
                describe(target.dtype, target.shape));
  }
  settle_codec(options.codec, source.dtype, source.shape);
  require_live(source.device, options.source_stream);
  require_live(target.device, options.target_stream);
  if (source.device.is_cuda() && target.device.is_cuda() &&
      options.codec.kind != Codec::Kind::kVideo)
    return move_between_gpus(source, target, options);
  // With the host at one end the CPU would have to code, which is slower than PCIe.
  const bool crosses = source.device.is_cuda() || target.device.is_cuda();
  if (options.codec.is_lossy() || (crosses && options.codec.kind == Codec::Kind::kLossless)) {
    return decode(encode(source, options.codec, Device::cpu(), options.source_stream), target,
                  options.target_stream);
  }
  copy_plainly(source, target, bytes, options);
}

}  // namespace widelane
