// A profile in memory: its file, and on each device the parts that computing there has needed.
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

  /// Points a section, whose rank is set, at group `index` on a device, which must be current. What
  /// it returns keeps those pointers good. On a GPU, `stream` must last as long as the process.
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
  /// By device and group. What all groups share comes under kMaxGroups.
  std::map<std::pair<int, u32>, std::shared_ptr<const Arrays>> placed_;
};

}  // namespace widelane
