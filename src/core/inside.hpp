// Gives the library access to the private state and constructors of its public classes, which name
// this struct as a friend.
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
