// Choosing how a tensor is coded.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "widelane/tensor.hpp"

namespace widelane {

struct WIDELANE_API Codec {
  /// Frames store these numbers, except kAuto, which is resolved before a frame is written.
  enum class Kind : std::uint8_t {
    kRaw = 0,         ///< The bytes as they are, with checksums.
    kLossless = 1,    ///< Every bit comes back.
    kFixed = 2,       ///< Lossy, at `bits` a value, for bfloat16, float16 and float32.
    kBounded = 3,     ///< No value moves by more than `bound`, for integers and real floats.
    kCalibrated = 4,  ///< Lossy, at about `rate` bits a value, for KV caches: see calibrated.hpp.
    kVideo = 5,       ///< Lossy HEVC at `qp`, on the video engines or the CPU: see video.hpp.
    kAuto = 255,      ///< The faster of raw and lossless on the link in use; lossless without one.
  };

  Kind kind = Kind::kLossless;
  /// 2 to 8 for kFixed, else 0.
  int bits = 0;
  /// The channel axis: the codecs keep separate statistics for each position along it. Use 1 for
  /// NCHW. A negative axis counts from the end.
  int channel_axis = -1;
  /// For kBounded, finite and not negative; at 0 every bit comes back. Else 0.
  double bound = 0;
  /// For kCalibrated, 0.1 to 8. Else 0.
  double rate = 0;
  /// For kVideo, the quantisation parameter, 0 to 51. Adding 6 doubles the error. Else 0.
  int qp = 0;

  /// Parses "raw", "lossless", "auto", "fixed:2" to "fixed:8", and specs such as "bounded:0.01",
  /// "calibrated:1.5" and "video:22". Letters may be upper or lower case.
  static Codec parse(std::string_view spec, int channel_axis = -1);
  /// The text that parse() takes.
  [[nodiscard]] std::string spec() const;

  static constexpr Codec raw() { return {Kind::kRaw}; }
  static constexpr Codec lossless() { return {Kind::kLossless}; }
  static constexpr Codec automatic() { return {Kind::kAuto}; }

  /// Whether its frames hold the tensor's bytes unchanged.
  [[nodiscard]] bool is_raw() const { return kind == Kind::kRaw; }
  /// Whether the link chooses the codec for each transfer.
  [[nodiscard]] bool is_auto() const { return kind == Kind::kAuto; }
  /// Whether the host drives the coding and waits for it, so that it cannot be queued on a stream.
  [[nodiscard]] bool is_host_driven() const;
  /// Whether it codes a KV cache through a profile, if it is given one.
  [[nodiscard]] bool uses_profile() const;
  /// Whether it may change values. kBounded with a bound of 0 does not.
  [[nodiscard]] bool is_lossy() const;
  /// Whether it needs a profile, token ids and whole groups of layers. Calls that take a lone
  /// tensor refuse it.
  [[nodiscard]] bool needs_context() const;
  /// Whether max_frame_bytes() is the exact size of every frame.
  [[nodiscard]] bool knows_size() const;
  /// Whether encode_into() and decode_into(), and so a CUDA graph, can run it.
  [[nodiscard]] bool runs_in_graph() const;
  /// Whether it can code tensors of this dtype.
  [[nodiscard]] bool takes(DType dtype) const;

  bool operator==(const Codec&) const = default;
};

/// Whether every lossy codec takes the dtype. Code that picks codecs for a model's tensors keeps
/// all other dtypes exact.
WIDELANE_API bool takes_every_lossy_codec(DType dtype);

/// The number of threads that the CPU codecs use, including the calling thread. The default is
/// WIDELANE_THREADS, or else every core that the process may run on.
WIDELANE_API int cpu_threads();
WIDELANE_API void set_cpu_threads(int count);

}  // namespace widelane
