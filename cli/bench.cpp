#include "bench.hpp"

#include <charconv>
#include <filesystem>
#include <iostream>
#include <sstream>

#include "command.hpp"
#include "core/dtype.hpp"
#include "core/units.hpp"
#include "files/input_file.hpp"
#include "files/output_file.hpp"
#include "files/overwrite.hpp"
#include "format/clips.hpp"
#include "format/header.hpp"
#include "hand_over.hpp"
#include "kit/relative_error.hpp"
#include "kit/rig.hpp"
#include "outputs.hpp"
#include "report.hpp"
#include "terminal.hpp"
#include "widelane/collectives.hpp"

namespace widelane::cli {
namespace {

using bench::Sample;

constexpr std::size_t kMostRead = std::size_t{1} << 30;
constexpr std::size_t kMostSample = std::size_t{4} << 30;

std::vector<std::string> split(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream stream(text + ',');
  for (std::string item; std::getline(stream, item, ',');) items.push_back(fold_case(item));
  return items;
}

/// Throws a UsageError with `usage` unless the text lists from `least` to `most` usable GPUs.
std::vector<Device> gpus_in(const std::string& text, std::size_t least, std::size_t most,
                            const std::string& usage) {
  const auto refuse = [&] { throw UsageError(usage + "; got '" + text + "'"); };
  std::vector<Device> devices;
  for (std::string item : split(text)) {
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

std::vector<Device> devices_of(const Arguments& arguments) {
  const std::string text = arguments.text("--devices", gpu_count() > 0 ? "0" : "cpu");
  if (fold_case(text) == "cpu") return {Device::cpu()};
  return gpus_in(text, 1, 2, "--devices takes cpu, one GPU or two, as in 0,1");
}

/// Tells a user who named no device why there is no GPU, such as a build without CUDA.
void explain_if_no_gpu() {
  if (gpu_count() > 0) return;
  try {
    const gpu::Scope first(Device::cuda(0));
  } catch (const Error& absence) {
    std::cerr << "widelane: only the CPU is used: " << printable(absence.what()) << '\n';
  }
}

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

// NCCL comes with torch, so this comparison runs in Python.
[[noreturn]] void compare_collectives(Arguments arguments) {
  refuse_beside("--collectives", arguments, {"FILE", "--size", "--threads"});
  set_devices(arguments, gpus_in(arguments.text("--devices", "0,1"), 2, kMaxRanks,
                                 "with --collectives, --devices takes 2 to 8 GPUs, as in 0,1"));
  hand_over("widelane.distributed._bench", "bench --collectives", arguments);
}

/// Throws a UsageError if writing the page would destroy anything but an earlier report.
void check_report_page(const std::filesystem::path& page) {
  // python/widelane/_report/page.py starts every page with this heading.
  constexpr std::string_view kHeading = "## Widelane hardware report\n";
  const auto is_report = [&](const std::filesystem::path& path) {
    const files::InputFile file(path);
    return file.size() >= kHeading.size() && file.read(0, kHeading.size()) == kHeading;
  };
  std::error_code absent;
  if (!std::filesystem::is_regular_file(page, absent) || files::open_descriptor_named(page)) return;
  const files::OverwriteRule rule{.kind = "a hardware report",
                                  .is_of_kind = is_report,
                                  .remedy = "remove it, or choose another name"};
  rule.check(page);
  refuse_link(page);
}

// Python runs the checks in child processes, some of which are this program.
[[noreturn]] void write_hardware_report(Arguments arguments) {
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

std::vector<BenchRow> rows_of(const Arguments& arguments) {
  std::vector<BenchRow> rows(1);
  for (const std::string& spec :
       split(arguments.text("--codec", "lossless,fixed:8,fixed:6,fixed:4"))) {
    const Codec codec = as_usage([&] { return for_lone_tensors(Codec::parse(spec)); });
    if (codec.is_auto()) throw UsageError("auto is raw or lossless; name those to measure them");
    rows.push_back({codec});
  }
  return rows;
}

std::size_t size_of_sample(const Arguments& arguments, Device device) {
  const std::size_t bytes = as_usage(
      [&] { return parse_bytes(arguments.text("--size", device.is_cuda() ? "256MiB" : "32MiB")); });
  if (bytes == 0 || bytes > kMostSample) throw UsageError("--size must be from 1B to 4GiB");
  return bytes;
}

std::vector<BenchRoute> routes_of(const std::vector<Device>& devices) {
  const Device first = devices.front();
  const Device last = devices.back();
  if (!first.is_cuda()) return {};
  std::vector<BenchRoute> routes{{first, Device::cpu()}, {Device::cpu(), first}};
  if (devices.size() > 1) routes.push_back({first, last, link_info(first, last).peer});
  if (first != last) routes.push_back({last, first, link_info(last, first).peer});
  return routes;
}

// Measures a codec's ratio and error on whole tensors. As in a pack, a dtype that a lossy codec
// does not take stays exact.
class Quality {
 public:
  void add(const Sample& tensor, const Codec& wanted, Device device) {
    const Codec codec = wanted.takes(tensor.dtype) ? wanted : Codec{};
    // The GPU's and the CPU's video encoders give different results, so video is coded on the
    // device where it will be timed.
    const bench::Buffer source(codec.is_host_driven() ? device : Device::cpu(), tensor.bytes);
    const Frame frame = encode(source.like(tensor.view()), codec, Device::cpu());
    Sample restored{tensor.dtype, tensor.shape, std::vector<std::byte>(tensor.bytes.size())};
    decode(frame, restored.view());
    coded_ += frame.size();
    if (codec.is_lossy()) return error_.add(tensor, restored.bytes);
    if (restored.bytes != tensor.bytes) throw Error(codec.spec() + " gave wrong bytes");
  }
  void report(std::size_t bytes, BenchRow& row) const {
    row.ratio = ratio(bytes, coded_);
    row.error = error_.value();
  }

 private:
  std::size_t coded_ = 0;
  bench::RelativeError error_;
};

void measure_quality(BenchReport& report, const std::function<Sample(std::size_t)>& read) {
  std::vector<Quality> qualities(report.rows.size());
  for (; report.tensors < report.file_tensors && report.bytes < kMostRead; ++report.tensors) {
    const Sample tensor = read(report.tensors);
    report.bytes += tensor.bytes.size();
    for (std::size_t i = 1; i < qualities.size(); ++i)
      qualities[i].add(tensor, report.rows[i].codec.value_or(Codec{}), report.device);
  }
  for (std::size_t i = 1; i < qualities.size(); ++i)
    qualities[i].report(report.bytes, report.rows[i]);
}

void measure_route(BenchReport& report, bench::Rig& rig, const BenchRoute& route) {
  std::vector<bench::Runner> runners;
  runners.reserve(report.rows.size());
  for (const BenchRow& row : report.rows) {
    runners.push_back(!route.target.is_cuda()   ? rig.to_host(row.codec)
                      : !route.source.is_cuda() ? rig.from_host(row.codec)
                                                : rig.to_gpu(row.codec, route.target));
  }
  const std::vector<double> seconds = bench::race(runners, rig.bytes());
  for (std::size_t i = 0; i < seconds.size(); ++i)
    report.rows[i].transfers.push_back(rig.gigabytes_per_second(seconds[i]));
}

void measure_speed(BenchReport& report, Sample sample) {
  ProgressLine progress("measuring");
  double done = 0;
  const auto advance = [&] {
    progress.show(++done / static_cast<double>(report.rows.size() + report.routes.size()));
  };
  bench::Rig rig(std::move(sample), report.device);
  for (BenchRow& row : report.rows) {
    const auto seconds =
        bench::race(row.codec ? std::vector{rig.encoder(*row.codec), rig.decoder(*row.codec)}
                              : std::vector{rig.local_copy()},
                    rig.bytes());
    row.encode = rig.gigabytes_per_second(seconds.front());
    row.decode = rig.gigabytes_per_second(seconds.back());
    if (row.codec && row.is_video()) row.encoder = encoders_named_in(rig.frame(*row.codec));
    advance();
  }
  for (const BenchRoute& route : report.routes) {
    if (!route.source.is_cuda() || route.source == report.device) {
      measure_route(report, rig, route);
    } else {
      bench::Rig other(rig.sample(), route.source);
      measure_route(report, other, route);
    }
    // An idle card slows its link, so the link is read while the card is still awake.
    if (route.target == report.device) report.slot = probing::slot_of(report.device);
    advance();
  }
}

void run(const Arguments& arguments) {
  if (arguments.has("--report")) write_hardware_report(arguments);
  if (arguments.has("--out")) throw UsageError("--out needs --report");
  if (arguments.has("--collectives")) compare_collectives(arguments);
  apply_threads(arguments);
  BenchReport report;
  report.rows = rows_of(arguments);
  const std::vector<Device> devices = devices_of(arguments);
  report.device = devices.front();
  const std::size_t size = size_of_sample(arguments, report.device);
  report.file = arguments.text("FILE");
  std::optional<TensorFile> file;
  if (!report.file.empty()) file.emplace(report.file);
  const Sample stack = file ? bench::stack_commonest(*file, size) : bench::synthetic_sample();
  std::erase_if(report.rows, [&](const BenchRow& row) {
    if (!row.codec || row.codec->takes(stack.dtype)) return false;
    if (!arguments.has("--codec")) return true;
    throw Error(row.codec->spec() + " does not take " + std::string(name_of(stack.dtype)) +
                ", which most of the file is");
  });

  if (!arguments.has("--devices")) explain_if_no_gpu();
  if (std::ranges::any_of(report.rows, &BenchRow::is_video)) {
    report.video_encoder = video_encoder_of(report.device);
    report.video_decoder = video_decoder_of(report.device);
  }
  report.file_tensors = file ? file->tensors().size() : 1;
  measure_quality(report, [&](std::size_t i) {
    return file ? Sample{file->tensors()[i].dtype, file->tensors()[i].shape, file->read(i)} : stack;
  });
  Sample sample = bench::tiled(stack, size);
  report.sample = describe(sample.dtype, sample.shape);
  report.sample_bytes = sample.bytes.size();
  report.hardware =
      report.device.is_cuda() ? gpu::model_of(report.device) : count_of(cpu_threads(), "thread");
  report.routes = routes_of(devices);
  measure_speed(report, std::move(sample));
  if (arguments.has("--json")) {
    print_json(std::cout, report);
  } else {
    print_text(std::cout, report);
  }
}

}  // namespace

Command bench_command() {
  return {.name = "bench",
          .summary = "Measure ratio, error, codec speed and transfer speed beside a plain copy",
          .examples = {"widelane bench kv.safetensors",
                       "widelane bench kv.safetensors --devices 0,1 --codec lossless,fixed:4",
                       "widelane bench --codec video:16", "widelane bench --collectives",
                       "widelane bench --report"},
          .parameters =
              {{"FILE", "Anything that pack takes, or a pack (default: synthetic data)", "", true},
               {"--devices",
                "cpu, a GPU, or two to verify and time both ways (default: 0 if there is a GPU)",
                "LIST"},
               {"--codec", "Codecs to measure (default: lossless,fixed:8,fixed:6,fixed:4)", "LIST"},
               {"--size", "What the tensors are tiled to (default: 256MiB, or 32MiB on the CPU)",
                "SIZE"},
               {"--collectives",
                "Check and time collectives beside NCCL's (default: on 0,1 with lossless,fixed:6)"},
               {"--report",
                "Check and time every GPU path, and write a page to share (default: on all GPUs)"},
               {"--out", "The page that --report writes (default: widelane-report.md)", "FILE"},
               threads_parameter()},
          .run = run};
}

}  // namespace widelane::cli
