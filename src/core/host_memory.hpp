#pragma once

#include <cstddef>
#include <memory>

namespace widelane {

/// Fresh pages cost more than the copy that fills them, so a few large blocks are kept for reuse:
/// 256 MiB at most.
std::shared_ptr<std::byte> recycled_memory(std::size_t bytes);

}  // namespace widelane
