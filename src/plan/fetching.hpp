// The modelled times of getting a prefix's KV onto a machine's GPUs.
#pragma once

#include "plan/machine.hpp"
#include "plan/model.hpp"

namespace widelane::planning {

/// The time to fetch `bytes` of KV, counted before compression. Decoding overlaps the transfer.
double fetch_seconds(double bytes, const Link& link, const CodecCost& codec,
                     const Machine& machine);

/// The time to prefill `tokens` after `past` cached ones, with the GPUs sharing each operator.
double prefill_seconds(const Model& model, const Machine& machine, double past, double tokens);

}  // namespace widelane::planning
