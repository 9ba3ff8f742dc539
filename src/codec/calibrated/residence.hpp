// A loaded profile: the file's bytes, and a cache of the arrays that have been copied to each
// device.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "codec/calibrated/section.hpp"
#include "widelane/calibrated.hpp"

namespace widelane {

struct Profile::State {
  explicit State(std::vector<std::byte> file);

  /// Sets a section's profile pointers to the arrays of group `index` on a device, copying them
  /// there if needed. The section's rank must be set, and the device must be current. The result
  /// keeps the arrays alive. On a GPU, `stream` must last as long as the process.
  std::shared_ptr<const void> place(u32 index, Device device, Stream stream,
                                    calibrated::Section& section);
  std::size_t resident_bytes(Device device);

  const std::vector<std::byte> bytes;
  const ProfileContents contents;

 private:
  /// Several arrays on one device.
  class Arrays;

  const calibrated::Tables tables_;
  std::mutex mutex_;
  /// Keyed by device and group. The arrays that all groups share have the group kMaxGroups.
  std::map<std::pair<int, u32>, std::shared_ptr<const Arrays>> placed_;
};

}  // namespace widelane
