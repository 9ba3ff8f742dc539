// Stands in for json_values.cpp in a build without the component `calibrated`. In such a build,
// only a profile's header is JSON.
#include "format/json_values.hpp"
#include "widelane/error.hpp"

namespace widelane::files {

void for_each_json_value(std::string_view, const std::function<void(const JsonValue&)>&) {
  throw Error(
      "this Widelane was built without the component calibrated, so it cannot read a profile. Add "
      "calibrated to WIDELANE_COMPONENTS and build it again");
}

}  // namespace widelane::files
