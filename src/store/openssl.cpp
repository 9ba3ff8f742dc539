#include "store/openssl.hpp"

#include <string>

#include "core/shared_library.hpp"
#include "widelane/error.hpp"

namespace widelane::storage {

const OpenSsl& openssl() {
  static const OpenSsl kFunctions = [] {
    const std::string version = std::to_string(OPENSSL_SHLIB_VERSION);
    const SharedLibrary library("libssl.so." + version);  // It brings libcrypto with it.
    OpenSsl found;
    const auto find = [&](const char* name, auto& function) {
      if (library.find(name, function)) return;
      throw Error("the store needs OpenSSL " + version + ", which cannot be loaded (" +
                  library.failure() + "). Install your system's package of it");
    };
#define WL_FIND(name) find(#name, found.name);
    WL_OPENSSL_FUNCTIONS(WL_FIND)
#undef WL_FIND
    return found;
  }();
  return kFunctions;
}

}  // namespace widelane::storage
