#include "core/shared_library.hpp"

#include <dlfcn.h>

namespace widelane {

SharedLibrary::SharedLibrary(const std::string& name, If condition)
    : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL |
                                       (condition == If::kAlreadyLoaded ? RTLD_NOLOAD : 0))) {}

void* SharedLibrary::address_of(const char* name) const {
  return handle_ == nullptr ? nullptr : dlsym(handle_, name);
}

}  // namespace widelane
