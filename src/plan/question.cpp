#include "plan/question.hpp"

#include <algorithm>

#include "plan/reading.hpp"

namespace widelane::planning {

Question::Question(const PlanOptions& options, const std::vector<Option>& known)
    : options_(options) {
  std::vector<std::string> names;
  names.reserve(known.size());
  for (const Option& option : known) names.emplace_back(option.name);
  for (const auto& [name, value] : options) {
    // Only Python gives a description, of a model that it has fetched or measured.
    if (name != "description" && std::ranges::find(names, name) == names.end()) {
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

void Question::note(const std::string& name, const Link& link) {
  note(name, link.bytes_per_second, link.name + ": " + format_rate(link.bytes_per_second),
       link.origin);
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
  ModelOptions given;
  if (has("weight-bits")) given.weight_bits = parsed("weight-bits", parse_number);
  if (given.weight_bits > 64) refuse("weight-bits", "the most is 64");
  if (has("kv-dtype")) {
    const std::string name = fold_case(text("kv-dtype"));
    given.kv_dtype = name.starts_with("fp8") ? DType::kFloat8E4M3 : parsed("kv-dtype", parse_dtype);
  }
  if (has("description")) given.description = text("description");
  Model model = read_model(text("model"), given);
  note("model", model.type, model.type,
       model.omission.empty() ? model.origin : model.origin + "; " + model.omission);
  note("parameters", model.parameters(), format_quantity(model.parameters(), ""), model.origin);
  note("active parameters", model.active_parameters(),
       format_quantity(model.active_parameters(), ""), model.origin);
  note("weight bytes", model.weight_bytes(), format_size(model.weight_bytes()),
       model.weight_origin);
  const std::string dtype(name_of(model.kv_dtype));
  note("kv dtype", dtype, dtype, has("kv-dtype") ? kGiven : model.kv_origin);
  return model;
}

Link Question::link(const Machine& machine, const std::optional<Link>& otherwise) {
  Link link = has("link") || !otherwise ? given_link(machine) : *otherwise;
  settle(link);
  return link;
}

Link Question::given_link(const Machine& machine) const {
  const std::string name = fold_case(text("link"));
  const std::optional<Link> link = name == "disk"   ? machine.disk
                                   : name == "host" ? machine.slowest_slot()
                                                    : parsed("link", link_named);
  if (!link) refuse("link", machine.name + " has no link to a " + (name == "host" ? "GPU" : name));
  return *link;
}

void Question::settle(Link& link) {
  const char* origin = link.origin == kMeasured ? kMeasured : kAssumed;
  if (has("link-latency")) link.latency_seconds = parsed("link-latency", parse_seconds);
  note("link", link);
  note("link latency", link.latency_seconds, format_seconds(link.latency_seconds),
       has("link-latency") ? kGiven : origin);
}

CodecCost Question::codec(const Codec& codec, DType dtype, const Machine& machine) {
  CodecCost cost;
  try {
    cost = cost_of(codec, dtype, machine, machine.weakest());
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
