#include "core/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>

namespace widelane {

SharedLibrary::SharedLibrary(const std::string& name, If condition)
    : handle_(dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL |
                                       (condition == If::kAlreadyLoaded ? RTLD_NOLOAD : 0))) {
  const char* reason = handle_ == nullptr ? dlerror() : nullptr;
  failure_ = reason != nullptr ? reason : name + " is of another version";
}

void* SharedLibrary::address_of(const char* name) const {
  return handle_ == nullptr ? nullptr : dlsym(handle_, name);
}

std::filesystem::path folder_of_this_code() {
  Dl_info symbol{};
  link_map* object = nullptr;
  dladdr1(reinterpret_cast<void*>(&folder_of_this_code), &symbol, reinterpret_cast<void**>(&object),
          RTLD_DL_LINKMAP);
  const bool is_library = object != nullptr && *object->l_name != '\0';
  std::error_code ignored;
  const std::filesystem::path file =
      is_library ? object->l_name : std::filesystem::read_symlink("/proc/self/exe", ignored);
  return std::filesystem::absolute(file, ignored).parent_path();
}

}  // namespace widelane
