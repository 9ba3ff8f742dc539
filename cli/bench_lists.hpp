// The comma-separated lists that `widelane bench` takes.
#pragma once

#include <string>
#include <vector>

#include "widelane/widelane.hpp"

namespace widelane::cli {

/// The items of a list, in lower case.
std::vector<std::string> items_in(const std::string& text);

/// Throws a UsageError with `usage` unless the text lists from `least` to `most` usable GPUs.
std::vector<Device> gpus_in(const std::string& text, std::size_t least, std::size_t most,
                            const std::string& usage);

/// Tells a user who listed no device why there is no GPU, such as a build without CUDA.
void explain_if_no_gpu();

}  // namespace widelane::cli
