#include "command.hpp"

#include <charconv>

#include "widelane/codec.hpp"

namespace widelane::cli {

std::string Arguments::text(const std::string& name, const std::string& fallback) const {
  return has(name) ? given.find(name)->second : fallback;
}

std::vector<std::string> Arguments::all(const std::string& name) const {
  std::vector<std::string> values;
  for (auto [each, end] = given.equal_range(name); each != end; ++each)
    values.push_back(each->second);
  return values;
}

std::optional<int> Arguments::integer(const std::string& name, int lowest, int highest) const {
  if (!has(name)) return std::nullopt;
  const std::string digits = text(name);
  int value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  if (error != std::errc{} || end != digits.data() + digits.size() || value < lowest ||
      value > highest) {
    throw UsageError(name + " takes a whole number from " + std::to_string(lowest) + " to " +
                     std::to_string(highest) + ", not " + files::in_quotes(digits));
  }
  return value;
}

Parameter threads_parameter() {
  return {"--threads", "CPU threads (default: WIDELANE_THREADS, or every core)", "N"};
}

void apply_threads(const Arguments& arguments) {
  if (const auto threads = arguments.integer("--threads", 1, 1024)) set_cpu_threads(*threads);
}

}  // namespace widelane::cli
