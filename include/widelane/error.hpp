// Every failure in Widelane is one of these exceptions. The library never ends the process.
#pragma once

#include <stdexcept>

#define WIDELANE_API __attribute__((visibility("default")))

namespace widelane {

/// A call that cannot be carried out: a bad argument or a missing GPU, for example.
class WIDELANE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bytes that are not what they claim to be: a damaged, truncated or foreign frame or file.
class WIDELANE_API FormatError : public Error {
 public:
  using Error::Error;
};

/// A GPU or the pool of pinned memory has no room. The call may succeed with less, or later.
class WIDELANE_API OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace widelane
