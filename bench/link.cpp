// Each route and codec beside a plain copy, on a file's tensors tiled to each size.
//
//   bench_link FILE [SIZE | SETTING=SIZE | only=NAME]...
//
// Without a size it runs from 4 KiB to 1 GiB. A setting changes a field of LinkTuning, and `only`
// picks one of codec, out, in and across, for the sizes that follow.
#include <cstdio>

#include "core/units.hpp"
#include "kit/program.hpp"
#include "kit/rig.hpp"
#include "link/tuning.hpp"

namespace widelane::bench {
namespace {

using Route = std::function<Runner(const std::optional<Codec>&)>;

void measure_codecs(Rig& rig, const std::vector<Codec>& codecs) {
  std::vector runners{rig.local_copy()};
  for (const Codec& codec : codecs)
    runners.insert(runners.end(), {rig.encoder(codec), rig.decoder(codec)});
  const std::vector<double> seconds = race(runners, rig.bytes());
  std::printf("  codec   copy %7.1f GB/s", rig.gigabytes_per_second(seconds[0]));
  for (std::size_t i = 0; i < codecs.size(); ++i) {
    std::printf(" | %s %.1f, %.1f GB/s (%.0f, %.0f us)", codecs[i].spec().c_str(),
                rig.gigabytes_per_second(seconds[2 * i + 1]),
                rig.gigabytes_per_second(seconds[2 * i + 2]), seconds[2 * i + 1] * 1e6,
                seconds[2 * i + 2] * 1e6);
  }
  std::printf("\n");
}

void measure_route(Rig& rig, const char* name, const Route& route, std::vector<Codec> codecs) {
  codecs.insert(codecs.begin(), Codec::parse("auto"));
  std::vector runners{route({})};
  for (const Codec& codec : codecs) runners.push_back(route(codec));
  const std::vector<double> seconds = race(runners, rig.bytes());
  std::printf("  %-7s copy %7.1f us %4.1f GB/s", name, seconds[0] * 1e6,
              rig.gigabytes_per_second(seconds[0]));
  for (std::size_t i = 0; i < codecs.size(); ++i) {
    std::printf(" | %s %7.1f us %.2fx", codecs[i].spec().c_str(), seconds[i + 1] * 1e6,
                seconds[0] / seconds[i + 1]);
  }
  std::printf("\n");
}

void measure(const Sample& stack, std::size_t bytes, const std::string& only) {
  const Device gpu = Device::cuda();
  Rig rig(tiled(stack, bytes), gpu);
  std::vector codecs{Codec{}, Codec::parse("fixed:4")};
  if (!codecs.back().takes(stack.dtype)) codecs.pop_back();
  std::printf("%s\n", format_bytes(rig.bytes()).c_str());
  const auto wanted = [&](const char* name) { return only.empty() || only == name; };
  if (wanted("codec")) measure_codecs(rig, codecs);
  if (wanted("out"))
    measure_route(rig, "out", [&](const auto& codec) { return rig.to_host(codec); }, codecs);
  if (wanted("in"))
    measure_route(rig, "in", [&](const auto& codec) { return rig.from_host(codec); }, codecs);
  if (wanted("across")) {
    measure_route(rig, "across", [&](const auto& codec) { return rig.to_gpu(codec, gpu); }, codecs);
    measure_route(
        rig, "queued", [&](const auto& codec) { return rig.to_gpu(codec, gpu, true); }, codecs);
  }
  std::fflush(stdout);
}

void run(const std::vector<std::string>& words) {
  if (words.empty()) throw Error("usage: bench_link FILE [SIZE | SETTING=SIZE | only=NAME]...");
  const TensorFile file(words[0]);
  const Sample stack = stack_commonest(file, std::size_t{1} << 30);
  const std::map<std::string, u64*> settings{
      {"least_segment", &link_tuning.least_segment},
      {"depth", &link_tuning.depth},
      {"least_warp_segment", &link_tuning.least_warp_segment},
      {"growth", &link_tuning.growth},
      {"copy_gap", &link_tuning.copy_gap},
      {"most_piece", &link_tuning.most_piece},
      {"direct_write", &link_tuning.direct_write},
      {"direct_read", &link_tuning.direct_read}};
  std::printf("%s on %s\n", words[0].c_str(), gpu::model_of(Device::cuda()).c_str());
  std::string only;
  bool sized = false;
  for (const std::string& word : std::span(words).subspan(1)) {
    const std::size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    if (equals == std::string::npos) {
      measure(stack, parse_bytes(word), only);
      sized = true;
    } else if (name == "only") {
      only = word.substr(equals + 1);
    } else {
      if (!settings.contains(name)) throw Error("unknown setting " + name);
      *settings.at(name) = name == "growth" ? parse_count(word.substr(equals + 1))
                                            : parse_bytes(word.substr(equals + 1));
      std::printf("%s ", word.c_str());
    }
  }
  for (std::size_t bytes = 4 << 10; !sized && bytes <= std::size_t{1} << 30; bytes *= 4)
    measure(stack, bytes, only);
}

}  // namespace
}  // namespace widelane::bench

int main(int argc, char** argv) {
  return widelane::bench::run_program(argc, argv, widelane::bench::run);
}
