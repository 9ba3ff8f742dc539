// The measurements of a probe. Each takes a second or a few.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "plan/machine.hpp"

namespace widelane::probing {

/// Fitted to matrix products: float16 on a GPU, float32 on the CPU.
planning::Roofline measure_products(Device device);
/// Bytes read and written a second by a large copy.
double measure_memory(Device device);
/// At least one end is a GPU.
planning::Link measure_link(Device source, Device target);
planning::CodecCost measure_codec(const Codec& codec, Device device);
/// In the sense of Processor::attention.
double measure_attention(const Codec& codec, Device device);

struct Disk {
  planning::Link reading;
  double written_bytes_per_second;
  /// Whether the file system let the page cache be bypassed.
  bool is_direct;
};

/// With a file of at most 256 MiB that has no name.
Disk measure_disk(const std::filesystem::path& folder);

struct Slot {
  unsigned generation = 0;
  unsigned width = 0;
  unsigned best_generation = 0;
  unsigned best_width = 0;
};

/// Empty if the driver does not say. An idle card slows its link, so ask just after a transfer.
std::optional<Slot> slot_of(Device gpu);
double memory_of(Device device);
std::string cpu_name();

}  // namespace widelane::probing
