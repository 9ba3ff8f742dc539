#include "plan/question.hpp"

#include <algorithm>

namespace widelane::planning {

Question::Question(const PlanOptions& options, const std::vector<Option>& known)
    : options_(options) {
  std::vector<std::string> names;
  names.reserve(known.size());
  for (const Option& option : known) names.emplace_back(option.name);
  for (const auto& [name, value] : options) {
    if (std::ranges::find(names, name) == names.end()) {
      refuse(name, "there is no such option; the nearest are " + nearest_names(name, names));
    }
  }
}

void Question::refuse(const std::string& name, const std::string& why) {
  throw files::UsageError("--" + name + ": " + why);
}

const std::string& Question::text(const std::string& name) const {
  if (!has(name)) throw files::UsageError("--" + name + " is required");
  return options_.at(name);
}

void Question::note(const std::string& name, const Json& value, const std::string& shown,
                    const std::string& origin) {
  std::string key = name;
  std::ranges::replace_if(key, [](char letter) { return letter == ' ' || letter == '-'; }, '_');
  inputs_.emplace_back(key, Json::object({{"value", value}, {"origin", origin}}));
  shown_.push_back({name, shown, origin});
}

double Question::count(const std::string& name, std::optional<double> absent, double most) {
  const double value =
      absent && !has(name) ? *absent : static_cast<double>(parsed(name, parse_count));
  if (value > most) refuse(name, "the most is " + format_number(most));
  note(name, value, format_number(value), has(name) ? kGiven : kAssumed);
  return value;
}

double Question::seconds(const std::string& name) {
  if (!has(name)) return std::numeric_limits<double>::infinity();
  const double value = parsed(name, parse_seconds);
  note(name, value, format_seconds(value), kGiven);
  return value;
}

Model Question::model() {
  std::optional<double> bits;
  if (has("weight-bits")) bits = parsed("weight-bits", parse_number);
  if (bits > 64) refuse("weight-bits", "the most is 64");
  Model model = read_model(text("model"), bits);
  if (has("kv-dtype")) {
    const std::string name = fold_case(text("kv-dtype"));
    model.kv_dtype = name.starts_with("fp8") ? DType::kFloat8E4M3 : parsed("kv-dtype", parse_dtype);
  }
  note("model", model.type, model.type,
       model.omission.empty() ? "config" : "config; " + model.omission);
  note("parameters", model.parameters(), format_quantity(model.parameters(), ""), "config");
  note("active parameters", model.active_parameters(),
       format_quantity(model.active_parameters(), ""), "config");
  note("weight bytes", model.weight_bytes(), format_size(model.weight_bytes()),
       bits ? kGiven : "config");
  const std::string dtype(name_of(model.kv_dtype));
  note("kv dtype", dtype, dtype, has("kv-dtype") ? kGiven : "config");
  return model;
}

Machine Question::machine(int default_gpus) {
  if (has("machine") && has("gpu")) refuse("gpu", "--machine names the GPU already");
  Machine machine = has("machine") ? parsed("machine", machine_named)
                    : has("gpu")   ? parsed("gpu", machine_with)
                                   : machine_with("H100");
  Processor& gpu = machine.gpu;
  if (!has("machine") && !has("gpu")) gpu.origin = std::string(kAssumed) + ": an H100's datasheet";
  const auto from = [&](const char* name) { return has(name) ? kGiven : gpu.origin; };
  const auto devices = [&](const char* name, int absent) {
    const std::int64_t count = has(name) ? parsed(name, parse_count) : absent;
    if (count > 4096) refuse(name, "the most is 4096");
    return static_cast<int>(count);
  };
  machine.gpus = devices("gpus", std::max(machine.gpus, default_gpus));
  machine.uplinks =
      devices("uplinks", has("machine") ? std::min(machine.uplinks, machine.gpus) : machine.gpus);
  machine.nics = devices("nics", machine.nics);
  if (has("tflops")) gpu.roofline.flops_per_second = parsed("tflops", parse_number) * 1e12;
  if (has("memory-bandwidth"))
    gpu.roofline.bytes_per_second = parsed("memory-bandwidth", parse_rate);
  if (has("memory")) gpu.memory_bytes = static_cast<double>(parsed("memory", parse_bytes));
  if (gpu.memory_bytes == 0) refuse("memory", "it must be above 0");

  const Roofline& roofline = gpu.roofline;
  if (has("tflops") && !has("machine") && !has("gpu")) gpu.name = "GPU";
  note("processor", gpu.name, gpu.name, has("machine") || has("gpu") ? kGiven : kAssumed);
  note("processors", machine.gpus, std::to_string(machine.gpus),
       has("machine") || has("gpus") ? kGiven : kAssumed);
  note("flops per second", roofline.flops_per_second,
       format_quantity(roofline.flops_per_second, "FLOP/s"), from("tflops"));
  note("memory bandwidth", roofline.bytes_per_second, format_rate(roofline.bytes_per_second),
       from("memory-bandwidth"));
  note("memory", gpu.memory_bytes, format_size(gpu.memory_bytes), from("memory"));
  return machine;
}

Link Question::link(const Machine& machine, const std::optional<Link>& otherwise) {
  std::optional<Link> link = otherwise;
  if (has("link") || !link) {
    const std::string name = fold_case(text("link"));
    link = name == "disk"   ? machine.disk
           : name == "host" ? machine.to_gpu
                            : parsed("link", link_named);
    if (!link)
      refuse("link", machine.name + " has no link to a " + (name == "host" ? "GPU" : name));
  }
  const char* origin = link->origin == kMeasured ? kMeasured : kAssumed;
  if (has("link-latency")) link->latency_seconds = parsed("link-latency", parse_seconds);
  note("link", link->bytes_per_second, link->name + ": " + format_rate(link->bytes_per_second),
       link->origin);
  note("link latency", link->latency_seconds, format_seconds(link->latency_seconds),
       has("link-latency") ? kGiven : origin);
  return *link;
}

CodecCost Question::codec(const Codec& codec, DType dtype, const Machine& machine) {
  CodecCost cost;
  try {
    cost = cost_of(codec, dtype, machine);
  } catch (const Error& error) {
    refuse("codec", error.what());
  }
  if (codec.is_raw()) return cost;
  if (has("ratio")) cost.ratio = parsed("ratio", parse_number);
  if (cost.ratio == 0)
    refuse("codec", "the ratio of " + cost.spec + " depends on the data: give --ratio");
  note(cost.spec + " ratio", cost.ratio, format_number(cost.ratio),
       has("ratio") ? kGiven : "measured on other models");
  note(cost.spec + " decoding", cost.decode_bytes_per_second,
       format_rate(cost.decode_bytes_per_second),
       cost.origin == kMeasured ? kMeasured : "scaled from an H100's measured speed");
  return cost;
}

CodecCost Question::codec(DType dtype, const Machine& machine) {
  const auto parse = [](const std::string& spec) { return Codec::parse(spec); };
  return codec(has("codec") ? parsed("codec", parse) : Codec::raw(), dtype, machine);
}

Answer Question::answer(Json::Members fields, const std::string& text) const {
  fields.emplace_back("inputs", Json::object(inputs_));
  return {format_table(shown_) + "\n" + text + "\nAll times are modelled.\n",
          Json::object(fields).text()};
}

std::string shortfall(double needed, const Processor& processor, double count) {
  const double memory = processor.memory_bytes * count;
  if (needed <= memory) return {};
  return "the model does not fit: it needs " + format_size(needed) + ", which is " +
         format_size(needed - memory) + " more than the " + format_size(memory) + " of " +
         format_number(count) + " x " + processor.name;
}

}  // namespace widelane::planning
