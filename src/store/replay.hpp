// A trace of requests, run through the store's index and its decisions with modelled time.
#pragma once

#include "plan/question.hpp"

namespace widelane::storage {

/// All but the trace and the tiers.
const std::vector<planning::Option>& replay_options();

/// `plots` also runs it at other capacities, for the answer's picture.
Answer replay(const std::filesystem::path& trace, const std::vector<std::string>& tiers,
              const PlanOptions& options, bool plots);

}  // namespace widelane::storage
