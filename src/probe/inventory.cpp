// What the system and NVIDIA's driver say of the hardware.
#include <unistd.h>

#include <array>
#include <fstream>

#include "core/gpu.hpp"
#include "core/shared_library.hpp"
#include "probe/measure.hpp"

namespace widelane::probing {
namespace {

/// Calls a function of a library whose calls return 0 for success. `Arguments` are its parameters.
template <class... Arguments>
bool call(const SharedLibrary& library, const char* name, Arguments... arguments) {
  int (*function)(Arguments...) = nullptr;
  return library.find(name, function) && function(arguments...) == 0;
}

}  // namespace

std::optional<Slot> slot_of(Device gpu) {
  const gpu::Scope scope(gpu);
  const SharedLibrary cuda("libcuda.so.1");
  const SharedLibrary nvml("libnvidia-ml.so.1");
  int device = 0;
  std::array<char, 32> bus{};
  // CUDA and NVML number the cards differently, so the card is identified by its PCI bus id.
  if (!call(cuda, "cuDeviceGet", &device, gpu.index) ||
      !call(cuda, "cuDeviceGetPCIBusId", bus.data(), static_cast<int>(bus.size()), device) ||
      !call(nvml, "nvmlInit_v2")) {
    return {};
  }
  void* card = nullptr;
  Slot slot;
  const bool known =
      call(nvml, "nvmlDeviceGetHandleByPciBusId_v2", static_cast<const char*>(bus.data()), &card) &&
      call(nvml, "nvmlDeviceGetCurrPcieLinkGeneration", card, &slot.generation) &&
      call(nvml, "nvmlDeviceGetCurrPcieLinkWidth", card, &slot.width) &&
      call(nvml, "nvmlDeviceGetGpuMaxPcieLinkGeneration", card, &slot.best_generation) &&
      call(nvml, "nvmlDeviceGetMaxPcieLinkWidth", card, &slot.best_width);
  call(nvml, "nvmlShutdown");
  return known ? std::optional(slot) : std::nullopt;
}

double memory_of(Device device) {
  if (!device.is_cuda()) {
    return static_cast<double>(sysconf(_SC_PHYS_PAGES)) *
           static_cast<double>(sysconf(_SC_PAGESIZE));
  }
  const gpu::Scope scope(device);
  const SharedLibrary cuda("libcuda.so.1");
  int handle = 0;
  std::size_t bytes = 0;
  if (!call(cuda, "cuDeviceGet", &handle, device.index) ||
      !call(cuda, "cuDeviceTotalMem_v2", &bytes, handle)) {
    throw Error("the driver does not say how much memory " + name_of(device) + " has");
  }
  return static_cast<double>(bytes);
}

std::string cpu_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const std::size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

}  // namespace widelane::probing
