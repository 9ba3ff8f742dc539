// The library's way into its public classes, which is closed to users.
#pragma once

#include <utility>

namespace widelane {

struct Inside {
  template <class Public>
  static auto& of(const Public& object) {
    return object.state();
  }

  template <class Public, class... Arguments>
  static Public make(Arguments&&... arguments) {
    return Public(std::forward<Arguments>(arguments)...);
  }
};

}  // namespace widelane
