#pragma once

#include <string>
#include <string_view>

namespace widelane::storage {

/// For a message that may quote a pool's URL which was mistyped, or given in the wrong place.
/// Whatever looks like such a URL, or like a login, becomes "***".
std::string hide_passwords(std::string_view message);

}  // namespace widelane::storage
