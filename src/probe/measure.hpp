// The measurements of a probe. Each takes a second or a few.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "plan/machine.hpp"

namespace widelane::probing {

/// Times matrix products, in float16 on a GPU and float32 on the CPU, and fits a roofline to them.
planning::Roofline measure_products(Device device);
/// The memory bandwidth of a large copy, counting the bytes both read and written.
double measure_memory(Device device);
/// Machine::python_layer_seconds just now, scaled from this thread's speed at similar work.
double estimate_python_layer();
/// At least one end is a GPU. It copies for about `seconds`.
planning::Link measure_link(Device source, Device target, double seconds);
/// The bytes a second in each direction between the host and a GPU, while both are busy.
double measure_duplex(Device gpu, double seconds);
planning::CodecCost measure_codec(const Codec& codec, Device device);
/// The speed of attention, in the unit of Processor::attention.
double measure_attention(const Codec& codec, Device device);

struct Disk {
  planning::Link reading;
  double written_bytes_per_second;
  /// Whether the file system let the page cache be bypassed.
  bool is_direct;
};

/// Measures the disk that holds `folder`, with an unlinked temporary file of at most 256 MiB.
Disk measure_disk(const std::filesystem::path& folder);

struct Slot {
  unsigned generation = 0;
  unsigned width = 0;
  unsigned best_generation = 0;
  unsigned best_width = 0;
};

/// The GPU's PCIe generation and width, if the driver reports them. An idle card slows its link, so
/// call this just after a transfer.
std::optional<Slot> slot_of(Device gpu);
double memory_of(Device device);
std::string cpu_name();

}  // namespace widelane::probing
