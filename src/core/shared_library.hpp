// A library that is loaded on first use, so that programs which never need it run without it.
#pragma once

#include <filesystem>
#include <string>

namespace widelane {

/// A library that has been loaded stays so for the life of the process.
class SharedLibrary {
 public:
  enum class If : bool { kFound, kAlreadyLoaded };

  explicit SharedLibrary(const std::string& name, If condition = If::kFound);

  /// Null if the library, or the function, is not there.
  template <class Function>
  bool find(const char* name, Function*& function) const {
    function = reinterpret_cast<Function*>(address_of(name));
    return function != nullptr;
  }

  /// Why a function was not found.
  [[nodiscard]] const std::string& failure() const { return failure_; }

 private:
  [[nodiscard]] void* address_of(const char* name) const;

  void* handle_;
  std::string failure_;
};

/// The folder of the program or library into which Widelane is linked.
std::filesystem::path folder_of_this_code();

}  // namespace widelane
