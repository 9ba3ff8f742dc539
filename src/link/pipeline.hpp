// The one pipeline. A source produces segments, a transport carries them, and a sink consumes them,
// all at once on different segments. Only the pipeline owns slots, events and streams.
// docs/architecture.md has a timeline.
#pragma once

#include <optional>
#include <vector>

#include "link/estimates.hpp"
#include "link/mode.hpp"
#include "link/plan.hpp"
#include "link/transport.hpp"

namespace widelane {

/// One GPU's end of a pipeline: its streams, and its ring of slots.
class Endpoint {
 public:
  /// With those for copies, two ends then fit CUDA's eight hardware queues.
  static constexpr u32 kKernelStreams = 3;

  /// Each stream starts after the caller's work. Segments take turns with the kernel streams, so
  /// that a GPU which a model keeps full starts several of them at its first pause.
  DeviceStream kernels(u32 turn) { return use(1 + (first_turn_ + turn) % kKernelStreams); }
  DeviceStream copies() { return use(0); }
  /// Has `later` wait for the kernels that have been queued.
  void join_kernels(const DeviceStream& later);

  DeviceStream caller;

 private:
  friend class Pipeline;
  struct StreamSet;

  /// Without it, all work goes on the caller's stream.
  void fork(bool is_sink, u32 segments);
  DeviceStream use(u32 index);

  std::shared_ptr<StreamSet> streams_;
  StreamEvent start_;
  u32 first_turn_ = 0;
  /// Copies on the caller's stream start some microseconds sooner, and hold that stream up.
  bool copies_in_line_ = false;
  /// A caller's stream that has to wait for the only segment's kernels runs them itself. Beside a
  /// model, handing them to another stream and back can cost each transfer one of its kernels.
  bool kernels_in_line_ = false;
  std::array<bool, 1 + kKernelStreams> is_used_{};
  std::vector<std::byte*> slots_;
  /// What it counts against the staging limit.
  u64 held_bytes_ = 0;
};

/// What a source and a sink have in common. Its constructor allocates, and queues no kernel.
class Stage {
 public:
  virtual ~Stage() = default;

  /// The staging that segment `k` needs at this end.
  [[nodiscard]] virtual u64 slot_bytes(u32 /*k*/) const { return 0; }
  /// Which of the endpoint's kernel streams codes segment `k`, or none if no kernel does.
  [[nodiscard]] virtual std::optional<u32> turn(u32 /*k*/) const { return {}; }
  /// Called on the host once all has succeeded on the GPU. It throws what kernels have reported.
  virtual void finish() {}

  /// Staging that all segments share. The stage asks for it, and the pipeline provides it.
  u64 shared_bytes = 0;
  std::byte* shared = nullptr;
  /// Where the first slot starts. The others follow it.
  std::byte* ring = nullptr;
  /// All the device memory at this end, taken on the caller's stream. The pipeline frees it.
  std::vector<gpu::Memory> memory;
};

class Source : public Stage {
 public:
  /// Queues the kernels that fill a slot.
  virtual void produce(u32 /*k*/, std::byte* /*slot*/, const DeviceStream& /*stream*/) {}
  /// Where the segment's runs lie. Each job's `room` is the length of its chunks, or an estimate of
  /// that unless it `is_produced`.
  [[nodiscard]] virtual std::vector<Job> contents(u32 /*k*/, std::byte* /*slot*/,
                                                  bool /*is_produced*/) const {
    return {};
  }

  u32 segments = 1, slots = 1;
  /// Whether a segment can be sent before the host has seen it produced.
  bool knows_lengths = true;
  /// Whether a segment can be sent by an estimate of its length, which the sink then makes good.
  bool can_estimate = false;
  /// Whether it reads memory that the caller may overwrite once the call has returned.
  bool reads_callers_memory = true;
  /// If it asks, the pipeline provides pinned memory that is laid out as the ring, for the chunks
  /// beyond a predicted length.
  bool overflows = false;
  PinnedBlock overflow;
};

class Sink : public Stage {
 public:
  /// Has the transport copy a segment's `contents` to where they belong.
  virtual void receive(u32 k, std::vector<Job> contents, std::byte* slot, Transport& transport) = 0;
  /// Queues the kernels that empty the slot. `stream` is the one of `endpoint` that turn() named.
  virtual void consume(u32 /*k*/, const DeviceStream& /*stream*/, Endpoint& /*endpoint*/) {}
  /// Queues what must follow every segment.
  virtual void conclude(const DeviceStream& /*stream*/) {}

  /// Whether it allocates as it receives, which a caller that must not wait leaves to another
  /// thread.
  bool allocates = false;
};

struct Path {
  /// An end on the host has no stream.
  DeviceStream source, sink;
  Route route;
  Mode mode;

  [[nodiscard]] bool is_queued() const {
    return mode == Mode::kQueued || mode == Mode::kBackground;
  }
};

/// One thread may use it at a time. None of its calls but the destructor waits for the GPU.
class Pipeline {
 public:
  /// When a segment whose kernels are queued is handed to the transport.
  enum class Send : u8 { kNever, kOnceProduced, kAtOnce, kEvenByEstimate };

  /// Allocates the slots for a transfer of about `bytes`. With a `sample`, it is timed.
  Pipeline(const Path& path, std::shared_ptr<Source> source, std::shared_ptr<Sink> sink, u64 bytes,
           std::optional<TransferKind> sample = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  /// Queues what has to be queued before the call returns, which is at least every read of the
  /// caller's memory. It waits only if those reads outnumber the slots.
  void start();
  /// Queues all that it can. Returns the event that it has to see pass next: that of the whole
  /// pipeline, once is_sealed().
  StreamEvent advance(Send when);
  /// Whether all its work has been queued, or given up.
  [[nodiscard]] bool is_sealed() const { return is_sealed_; }
  /// Queues nothing more, after a failure.
  void abandon() noexcept;
  /// For a sealed pipeline. If `stream` is the sink's, that end's memory is freed in its order.
  void precede(const DeviceStream& stream);
  /// After its end has passed. It throws what kernels have reported.
  void finish();

  /// What the pipelines of calls that have returned hold on a GPU.
  static u64 held_bytes(Device device);

 private:
  void produce(u32 k);
  void send(u32 k, bool is_produced);
  void seal();
  void bridge_from_previous();
  void release(Endpoint& end, Stage& stage, bool has_ended);
  /// The end whose copy stream writes the sink.
  Endpoint& writing_end();

  struct SlotEvents {
    StreamEvent filled, emptied, consumed;
  };

  Path path_;
  std::shared_ptr<Source> source_;
  std::shared_ptr<Sink> sink_;
  Transport transport_;
  Endpoint from_, to_;
  std::vector<SlotEvents> events_;
  u32 produced_ = 0, sent_ = 0;
  bool is_started_ = false, is_sealed_ = false;
  StreamEvent end_;
  std::optional<TransferKind> sample_;
  std::size_t pinned_at_start_ = 0;
  StreamEvent timed_start_, previous_end_;
  /// Before and after each segment's copies, if it is timed.
  std::vector<std::pair<StreamEvent, StreamEvent>> timed_copies_;
};

/// Throws unless the device can be used, and the stream is not being captured.
void require_live(Device device, Stream stream);

}  // namespace widelane
