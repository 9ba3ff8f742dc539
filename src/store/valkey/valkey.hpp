#pragma once

#include <memory>

#include "widelane/pool.hpp"

namespace widelane::storage {

/// The pool back end for Valkey or Redis, as a single server or a cluster.
std::unique_ptr<PoolBackend> valkey_backend(std::string_view url, double timeout);

}  // namespace widelane::storage
