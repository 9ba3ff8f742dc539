#include "bench_in_python.hpp"

#include <filesystem>

#include "bench_lists.hpp"
#include "core/units.hpp"
#include "hand_over.hpp"
#include "outputs.hpp"
#include "widelane/collectives.hpp"

namespace widelane::cli {
namespace {

void refuse_beside(const std::string& mode, const Arguments& arguments,
                   std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (arguments.has(name)) throw UsageError(mode + " does not take " + name);
  }
}

/// Rewrites --devices in the one form that Python reads: "0,1", or "cpu" if there are no GPUs.
void set_devices(Arguments& arguments, const std::vector<Device>& gpus) {
  std::string indices;
  for (const Device device : gpus)
    indices.append(indices.empty() ? "" : ",").append(std::to_string(device.index));
  arguments.given.erase("--devices");
  arguments.given.emplace("--devices", gpus.empty() ? "cpu" : indices);
}

}  // namespace

void compare_collectives(Arguments arguments) {
  refuse_beside("--collectives", arguments, {"FILE", "--size", "--threads"});
  set_devices(arguments, gpus_in(arguments.text("--devices", "0,1"), 2, kMaxRanks,
                                 "with --collectives, --devices takes 2 to 8 GPUs, as in 0,1"));
  hand_over("widelane.distributed._bench", "bench --collectives", arguments);
}

void write_hardware_report(Arguments arguments) {
  constexpr std::size_t kMostGpus = 64;
  refuse_beside("--report", arguments, {"FILE", "--size", "--codec", "--collectives", "--threads"});
  if (!arguments.has("--out")) arguments.given.emplace("--out", "widelane-report.md");
  check_report_page(arguments.text("--out"));
  std::vector<Device> gpus;
  if (!arguments.has("--devices")) {
    for (int index = 0; index < gpu_count(); ++index) gpus.push_back(Device::cuda(index));
    explain_if_no_gpu();
  } else if (fold_case(arguments.text("--devices")) != "cpu") {
    gpus = gpus_in(arguments.text("--devices"), 1, kMostGpus,
                   "with --report, --devices takes cpu or a list of GPUs, as in 0,1");
  }
  set_devices(arguments, gpus);
  arguments.given.emplace("--program", std::filesystem::read_symlink("/proc/self/exe").string());
  hand_over("widelane._report.command", "bench --report", arguments,
            {.names = "Widelane's Python package", .requirement = "widelane"});
}

}  // namespace widelane::cli
