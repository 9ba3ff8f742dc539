#include "kit/rig.hpp"

#include <atomic>
#include <cstring>

#include "core/portable.hpp"
#include "core/threads.hpp"
#include "kit/relative_error.hpp"

namespace widelane::bench {
namespace {

// A sanity limit on the relative error, above that of fixed:2 on any data.
constexpr double kMostError = 0.9;
// Above this QP, video may keep nothing but the means, so its error is not checked.
constexpr int kMostFaithfulQp = 30;

bool are_equal(const std::byte* found, const std::vector<std::byte>& wanted) {
  constexpr std::size_t kPiece = 8 << 20;
  std::atomic<bool> equal = true;
  parallel_for(ceil_div(wanted.size(), kPiece), wanted.size(), [&](std::size_t piece) {
    const std::size_t at = piece * kPiece;
    if (std::memcmp(found + at, &wanted[at], std::min(kPiece, wanted.size() - at)) != 0)
      equal = false;
  });
  return equal;
}

Buffer host_buffer(Device device, std::size_t bytes) {
  const gpu::Scope scope(device);
  return device.is_cuda() ? Buffer::pinned(bytes) : Buffer(Device::cpu(), bytes);
}

}  // namespace

Rig::Rig(Sample sample, Device device)
    : sample_(std::move(sample)),
      device_(device),
      source_(device, sample_.bytes),
      output_(device, bytes()),
      host_(host_buffer(device, bytes())),
      rubbish_(device, std::vector(bytes(), std::byte{0xA5})) {}

const Frame& Rig::frame(const Codec& codec) {
  const auto found = frames_.find(codec.spec());
  if (found != frames_.end()) return found->second;
  return frames_.emplace(codec.spec(), encode(source_.like(sample_.view()), codec, Device::cpu()))
      .first->second;
}

const std::vector<std::byte>& Rig::expected(const std::optional<Codec>& codec) {
  if (!codec || !codec->is_lossy()) return sample_.bytes;
  std::vector<std::byte>& restored = lossy_[codec->spec()];
  if (restored.empty()) {
    restored.resize(bytes());
    decode(frame(*codec), {restored.data(), sample_.dtype, sample_.shape});
    const RelativeError error = error_of(sample_, restored);
    const bool close = codec->bound > 0 ? error.largest() <= codec->bound
                                        : error.value() < kMostError || codec->qp > kMostFaithfulQp;
    if (!close) throw Error(codec->spec() + " did not restore the sample");
  }
  return restored;
}

// The device does the overwriting, because DMA into cache lines that the CPU has just written is
// far slower, which would distort the next timing.
void Rig::spoil(std::span<const std::byte> memory) const {
  auto* to = const_cast<std::byte*>(memory.data());
  const std::size_t size = std::min(bytes(), memory.size());
  if (!device_.is_cuda()) return rubbish_.read({to, size});
  const gpu::Scope scope(device_);
  gpu::copy(to, rubbish_.data(), size, {});
  rubbish_.wait();
}

void Rig::require_restored(const Buffer& buffer, const std::optional<Codec>& codec, bool fresh) {
  if (buffer.data() != host_.data()) buffer.read(host_.span());
  if (are_equal(host_.data(), expected(codec))) return;
  if (fresh && codec && codec->is_host_driven() &&
      error_of(sample_, host_.span()).value() < 1.05 * error_of(sample_, expected(codec)).value()) {
    return;
  }
  throw Error((codec ? codec->spec() : "a plain copy") + " gave wrong bytes");
}

void Rig::require_restored(const Frame& frame, const Codec& codec) {
  spoil(host_.span());
  decode(frame, host_.like(sample_.view()));
  require_restored(host_, codec, true);
}

Runner Rig::filling(const Buffer& output, const std::optional<Codec>& codec,
                    std::function<void()> run, bool fresh) {
  return {[=, this] { spoil(output.span()); }, std::move(run),
          [=, this] { require_restored(output, codec, fresh); }};
}

Runner Rig::encoder(const Codec& codec) {
  if (!codec.runs_in_graph()) return to_host(codec);
  const TensorView tensor = source_.like(sample_.view());
  const Buffer frame(device_, max_frame_bytes(codec, tensor.dtype, tensor.shape));
  const Buffer workspace(device_, workspace_bytes({&tensor, 1}, codec));
  const Buffer size(device_, sizeof(std::int64_t));
  return {[=, this] { spoil(frame.span()); },
          [=] {
            const std::span<std::byte> out = frame.span();
            encode_into({&tensor, 1}, codec, {&out, 1},
                        reinterpret_cast<std::int64_t*>(size.data()), workspace.span());
            frame.wait();
          },
          [=, this] {
            std::int64_t length = 0;
            size.read(std::as_writable_bytes(std::span(&length, 1)));
            std::vector<std::byte> bytes(length);
            frame.read(bytes);
            require_restored(Frame::view(bytes), codec);
          }};
}

Runner Rig::decoder(const Codec& codec) {
  if (!codec.runs_in_graph()) return from_host(codec);
  const TensorView tensor = output_.like(sample_.view());
  const Frame frame = encode(source_.like(tensor), codec, device_);
  const Buffer workspace(device_, workspace_bytes({&tensor, 1}, codec));
  const Buffer status(device_, sizeof(Status));
  return filling(output_, codec, [=] {
    const std::span in(frame.data(), frame.size());
    decode_into({&in, 1}, codec, {&tensor, 1}, reinterpret_cast<Status*>(status.data()),
                workspace.span());
    status.wait();
  });
}

Runner Rig::local_copy() {
  return filling(output_, {}, [this] { output_.write(source_.span()); });
}

Runner Rig::to_host(const std::optional<Codec>& codec) {
  if (!codec) return filling(host_, {}, [this] { source_.read(host_.span()); });
  const auto frame = std::make_shared<std::optional<Frame>>();
  const auto release = [frame] { return std::exchange(*frame, std::nullopt).value(); };
  // The pinned pool gives the next frame the same memory, so spoiling the last frame spoils that.
  return {[=, this] {
            const Frame last = release();
            spoil({last.data(), last.size()});
          },
          [=, tensor = source_.like(sample_.view())] {
            *frame = encode(tensor, *codec, Device::cpu());
          },
          [=, this] { require_restored(release(), *codec); }};
}

Runner Rig::from_host(const std::optional<Codec>& codec) {
  if (!codec) {
    const Buffer pinned = host_buffer(device_, bytes());
    source_.read(pinned.span());
    return filling(output_, {}, [=, this] { output_.write(pinned.span()); });
  }
  const TensorView tensor = output_.like(sample_.view());
  return filling(output_, codec, [=, coded = frame(*codec)] { decode(coded, tensor); });
}

Runner Rig::to_gpu(const std::optional<Codec>& codec, Device target, bool non_blocking) {
  const Buffer output = target == device_ ? output_ : Buffer(target, bytes());
  const MoveOptions options{.codec = codec.value_or(Codec::raw()), .non_blocking = non_blocking};
  return filling(
      output, codec,
      [=, from = source_.like(sample_.view()), to = output.like(sample_.view())] {
        move(from, to, options);
        if (non_blocking) synchronize();
      },
      true);
}

}  // namespace widelane::bench
