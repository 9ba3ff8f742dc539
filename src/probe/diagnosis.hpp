// What a probe's figures mean.
#pragma once

#include <string>
#include <vector>

#include "probe/measure.hpp"
#include "widelane/link.hpp"

namespace widelane::probing {

struct Findings {
  planning::Machine machine;
  /// Each GPU's PCIe slot, if the driver reports it.
  std::vector<std::optional<Slot>> slots{};
  std::optional<LinkInfo::Peer> peer{};
};

/// Explains the findings in sentences, of which the first names the bottleneck.
std::vector<std::string> diagnose(const Findings& findings);

}  // namespace widelane::probing
