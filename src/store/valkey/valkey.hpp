#pragma once

#include "store/engine.hpp"

namespace widelane::storage {

/// The pool back end for Valkey or Redis, as a single server or a cluster.
std::unique_ptr<Engine> valkey_engine(std::string_view url, double timeout);

}  // namespace widelane::storage
