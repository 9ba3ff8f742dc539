// The modelled times of getting a prefix's KV onto a machine's GPUs.
#pragma once

#include "plan/machine.hpp"
#include "plan/model.hpp"

namespace widelane::planning {

/// What all of a machine's links of this kind carry to its GPUs together.
double supply_of(const Link& link, const Machine& machine);

/// For `bytes` of raw KV. Decoding overlaps the transfer.
double fetch_seconds(double bytes, const Link& link, const CodecCost& codec,
                     const Machine& machine);

/// For `tokens` after `past` ones, with the GPUs sharing each operator.
double prefill_seconds(const Model& model, const Machine& machine, double past, double tokens);

}  // namespace widelane::planning
