// Simulates a trace of requests with the store's own eviction policy and its choice between
// fetching and recomputing. Times come from the planner's model.
#pragma once

#include "plan/question.hpp"

namespace widelane::storage {

/// The options of `widelane replay`, apart from the trace and the tiers.
const std::vector<planning::Option>& replay_options();

/// With `plots`, the trace is also simulated at other capacities, to draw the answer's chart.
Answer replay(const std::filesystem::path& trace, const std::vector<std::string>& tiers,
              const PlanOptions& options, bool plots);

}  // namespace widelane::storage
