// Measuring a link. link_info() does it once for each pair of devices.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "link/transport.hpp"
#include "widelane/link.hpp"

namespace widelane {

/// Carries the bytes to the other GPU and reads back what arrived. Returns the seconds that the
/// crossing alone took.
using Trial = std::function<double(std::span<const std::byte> sent, std::span<std::byte> arrived)>;

/// Tries both paths with several patterns and sizes. `peer` is empty where the driver offers none.
/// Throws if the path through the host damages data.
LinkInfo compare_paths(const Trial& host, const Trial& peer);

/// A card is its own peer only in tests. Two cards are measured first.
Route route_between(Device source, Device target);

}  // namespace widelane
