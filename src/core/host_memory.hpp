#pragma once

#include <cstddef>
#include <memory>

namespace widelane {

/// Allocates host memory. Faulting in fresh pages costs more than the copy that fills them, so a
/// few large blocks, 256 MiB at most, are kept for reuse after they are freed.
std::shared_ptr<std::byte> recycled_memory(std::size_t bytes);

/// Asks for transparent huge pages for a block that was just allocated and is about to be filled.
/// With small pages, the page faults take as long as the CPU codecs do.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace widelane
