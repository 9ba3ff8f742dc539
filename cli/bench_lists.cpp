#include "bench_lists.hpp"

#include <charconv>
#include <iostream>
#include <sstream>

#include "command.hpp"
#include "core/gpu.hpp"
#include "core/units.hpp"
#include "terminal.hpp"

namespace widelane::cli {

std::vector<std::string> items_in(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text + ',');
  for (std::string item; std::getline(stream, item, ',');) items.push_back(fold_case(item));
  return items;
}

std::vector<Device> gpus_in(const std::string& text, std::size_t least, std::size_t most,
                            const std::string& usage) {
  const auto refuse = [&] { throw UsageError(usage + "; got '" + text + "'"); };
  std::vector<Device> devices;
  for (std::string item : items_in(text)) {
    if (item.starts_with("cuda:")) item.erase(0, 5);
    Device device;
    const char* end = item.data() + item.size();
    if (std::from_chars(item.data(), end, device.index).ptr != end || !device.is_cuda()) refuse();
    devices.push_back(device);
  }
  if (devices.size() < least || devices.size() > most) refuse();
  for (const Device device : devices) as_usage([&] { const gpu::Scope usable(device); });
  return devices;
}

void explain_if_no_gpu() {
  if (gpu_count() > 0) return;
  try {
    const gpu::Scope first(Device::cuda(0));
  } catch (const Error& absence) {
    std::cerr << "widelane: only the CPU is used: " << printable(absence.what()) << '\n';
  }
}

}  // namespace widelane::cli
