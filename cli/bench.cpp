#include "bench.hpp"

#include <iostream>

#include "bench_in_python.hpp"
#include "bench_lists.hpp"
#include "command.hpp"
#include "core/dtype.hpp"
#include "core/units.hpp"
#include "format/clips.hpp"
#include "format/header.hpp"
#include "kit/relative_error.hpp"
#include "kit/rig.hpp"
#include "report.hpp"
#include "terminal.hpp"

namespace widelane::cli {
namespace {

using bench::Sample;

constexpr std::size_t kMostRead = std::size_t{1} << 30;
constexpr std::size_t kMostSample = std::size_t{4} << 30;

std::vector<Device> devices_of(const Arguments& arguments) {
  const std::string text = arguments.text("--devices", gpu_count() > 0 ? "0" : "cpu");
  if (fold_case(text) == "cpu") return {Device::cpu()};
  return gpus_in(text, 1, 2, "--devices takes cpu, one GPU or two, as in 0,1");
}

std::vector<BenchRow> rows_of(const Arguments& arguments) {
  std::vector<BenchRow> rows(1);
  for (const std::string& spec :
       items_in(arguments.text("--codec", "lossless,fixed:8,fixed:6,fixed:4"))) {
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
