#pragma once

#include <cstddef>
#include <memory>

namespace widelane {

/// Fresh pages cost more than the copy that fills them, so a few large blocks are kept for reuse:
/// 256 MiB at most.
std::shared_ptr<std::byte> recycled_memory(std::size_t bytes);

/// For a block that was just allocated and is about to be filled. Faults on small pages take as
/// long as the CPU codecs do.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace widelane
