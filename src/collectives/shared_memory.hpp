// Opening and mapping the memory of a Rendezvous.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "core/descriptor.hpp"

namespace widelane::collectives {

/// Throws if this process cannot reach it.
Descriptor open_rendezvous(std::string_view address);
/// Grows the file to at least `bytes`, and maps those. Pages take memory only once they are used.
/// A forked child does not inherit the mapping.
std::shared_ptr<std::byte> map_shared(const Descriptor& file, std::size_t bytes);

}  // namespace widelane::collectives
