#pragma once

#include "store/engine.hpp"

namespace widelane::storage {

/// Valkey or Redis, alone or as a cluster.
std::unique_ptr<Engine> valkey_engine(std::string_view url, double timeout);

}  // namespace widelane::storage
