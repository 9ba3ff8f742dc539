// Checks a call's arguments, settles its codec and path, and hands it to a lane.
#include <unistd.h>

#include <algorithm>

#include "collectives/lane.hpp"
#include "core/strided.hpp"
#include "core/units.hpp"

namespace widelane {
namespace {

using namespace collectives;
using Tensors = std::span<const TensorView>;

// Up to here one kernel is done sooner than the copy engines, whose path has several hand-overs.
constexpr u64 kUsualDirectBytes = 512 << 10;
// In a piece with fewer rows `fixed` has no scale for each channel, and hidden states need one.
constexpr u64 kLeastLossyRows = 64;

/// What a public call asks for.
struct Request {
  std::string_view name;
  Tensors inputs, outputs;
  const CollectiveOptions& options;
  std::optional<Reduction> reduction{};
  /// The root of a broadcast.
  int root = -1;
  u32 shards = 1;
  bool has_direct_kernel = false;

  [[nodiscard]] const TensorView& like() const { return inputs.empty() ? outputs[0] : inputs[0]; }
};

std::span<std::byte> bytes_of(const TensorView& tensor) {
  return {static_cast<std::byte*>(tensor.data), size_of(tensor.dtype, tensor.shape)};
}

void check_tensors(const Request& request) {
  const TensorView& like = request.like();
  const std::string_view name = request.name;
  for (const Tensors tensors : {request.inputs, request.outputs}) {
    for (const TensorView& tensor : tensors) {
      validate_source(tensor);
      if (!is_dense(tensor)) throw Error(std::string(name) + " takes only contiguous tensors");
      if (tensor.dtype != like.dtype || tensor.shape != like.shape ||
          tensor.device != like.device) {
        throw Error("the tensors of " + std::string(name) + " must be alike, but one is " +
                    describe(like.dtype, like.shape) + " on " + name_of(like.device) +
                    ", and another " + describe(tensor.dtype, tensor.shape) + " on " +
                    name_of(tensor.device));
      }
    }
  }
}

// Pieces are written while later ones are still to be read, so an output can share memory only with
// the input whose place it takes. `partner` gives the index of that input.
void check_overlaps(const Request& request,
                    const std::function<std::size_t(std::size_t)>& partner) {
  for (std::size_t out = 0; out < request.outputs.size(); ++out) {
    const std::span<std::byte> written = bytes_of(request.outputs[out]);
    for (std::size_t in = 0; in < request.inputs.size(); ++in) {
      const auto* read = static_cast<std::byte*>(request.inputs[in].data);
      if (read == written.data() && in == partner(out)) continue;
      if (read < written.data() + written.size() && written.data() < read + written.size()) {
        throw Error("an output of " + std::string(request.name) +
                    " overlaps an input other than the one that it replaces");
      }
    }
  }
}

Codec codec_for(const Request& request, const Cut& cut) {
  const Codec& asked = request.options.codec;
  if (!asked.runs_in_graph() && !asked.is_auto())
    throw Error("codec '" + asked.spec() +
                "' cannot carry a collective; use lossless, fixed:BITS, bounded:ERR or raw");
  const CollectivePath path = request.options.path;
  const bool by_size = path == CollectivePath::kBySize;
  if (path == CollectivePath::kDirect ||
      (by_size && cut.rows * cut.row_bytes < kLeastCodedCollectiveBytes))
    return Codec::raw();
  const DType dtype = request.like().dtype;
  const Reduction reduction = request.reduction.value_or(Reduction::kSum);
  const bool may_lose = takes_every_lossy_codec(dtype) &&
                        (reduction == Reduction::kSum || reduction == Reduction::kAverage) &&
                        (!by_size || cut.rows >= kLeastLossyRows * request.shards);
  if (asked.is_auto() || !asked.takes(dtype) || (asked.is_lossy() && !may_lose))
    return Codec::lossless();
  Codec codec = asked;
  codec.channel_axis = -1;
  return codec;
}

// Gives a call its frames' layouts. If one would not fit its slot, the call goes raw instead.
void lay_out_frames(Call& call, const Group& group) {
  if (call.codec.is_raw()) return;
  for (u64 piece = 0; piece < call.cut.pieces; ++piece) {
    const u64 rows = call.cut.rows_in(piece);
    if (rows == 0 || call.layouts.contains(rows)) continue;
    const Layout layout = Layout::of(frame_info(call.codec, call.dtype, call.cut.shape_of(rows)));
    if (layout.max_frame_bytes() > group.part_bytes ||
        scratch_bytes(layout, layout.chunks) > scratch_bytes_for(group.piece_bytes)) {
      call.layouts.clear();
      break;
    }
    call.layouts.emplace(rows, layout);
  }
  if (call.layouts.empty()) call.codec = Codec::raw();
}

Signature signature_of(const Request& request, const Call& call, bool is_direct) {
  u64 hash = 0;
  for (const char letter : std::string(request.name) + call.codec.spec())
    hash = hash * 131 + letter;
  for (const u64 field :
       {static_cast<u64>(call.dtype), call.cut.rows, call.cut.width, static_cast<u64>(call.op),
        static_cast<u64>(request.root), static_cast<u64>(is_direct)}) {
    hash = scramble(hash + field);
  }
  return static_cast<Signature>(hash) | 1U << 31;
}

std::string describe_call(const Request& request, const Call& call) {
  constexpr std::string_view kReductions[] = {"sum", "average", "product", "min", "max"};
  std::string text(request.name);
  if (request.reduction)
    text += " (" + std::string(kReductions[static_cast<int>(*request.reduction)]) + ")";
  if (request.root >= 0) text += " from rank " + std::to_string(request.root);
  return text + " of " + describe(call.dtype, request.like().shape) + " by " + call.codec.spec();
}

}  // namespace

struct Communicator::State {
  State(std::string_view address, int rank, int ranks, const CommunicatorOptions& options)
      : group(address, rank, ranks, options), watchdog(group) {
    std::vector<u32> others;
    for (u32 peer = 0; peer < group.ranks; ++peer) {
      if (peer == group.rank) continue;
      others.push_back(peer);
      add_lane({group, sending_lane(peer), {peer}, {}});
      add_lane({group, receiving_lane(peer), {}, {peer}});
    }
    add_lane({group, 0, others, others});
  }

  ~State() {
    for (const auto& lane : lanes) {
      if (lane) lane->drain();
    }
    // Before the lanes free their memory, which waits for the whole GPU.
    group.leave();
  }

  static u32 sending_lane(u32 peer) { return 1 + peer; }
  static u32 receiving_lane(u32 peer) { return 1 + kMaxRanks + peer; }

  void add_lane(const Wiring& wiring) {
    lanes[wiring.lane] = std::make_unique<Lane>(wiring, watchdog);
  }

  [[nodiscard]] u32 checked_peer(int peer, bool may_be_self) const {
    if (peer < 0 || peer >= static_cast<int>(group.ranks) ||
        (peer == static_cast<int>(group.rank) && !may_be_self)) {
      throw Error("rank " + std::to_string(peer) + " is not " + (may_be_self ? "a" : "another") +
                  " rank of the communicator");
    }
    return peer;
  }

  void check_count(std::string_view name, Tensors tensors) const {
    if (tensors.size() == group.ranks) return;
    throw Error(std::string(name) + " takes one tensor for each of " + std::to_string(group.ranks) +
                " ranks, not " + std::to_string(tensors.size()));
  }

  void check_usable() const {
    if (process != getpid()) throw Error("a forked process cannot use its parent's communicator");
    group.check();
  }

  /// Settles everything but the rounds.
  Call begin(const Request& request) {
    check_usable();
    check_tensors(request);
    const TensorView& like = request.like();
    const Cut cut(like.dtype, like.shape, request.shards, group.piece_bytes);
    Call call{like.device,
              request.options.stream,
              request.options.blocking || !like.device.is_cuda(),
              like.dtype,
              request.reduction ? operator_for(*request.reduction, like.dtype) : Operator::kSum,
              codec_for(request, cut),
              cut,
              0};
    lay_out_frames(call, group);
    for (const TensorView& output : request.outputs) call.outputs.push_back(bytes_of(output));
    call.signature = signature_of(request, call, is_direct(request, call));
    group.remember(call.signature, [&] { return describe_call(request, call); });
    return call;
  }

  static bool is_direct(const Request& request, const Call& call) {
    const CollectivePath path = request.options.path;
    const u64 bytes = call.bytes_of(call.cut.rows);
    return request.has_direct_kernel && !call.is_blocking && path != CollectivePath::kPieces &&
           bytes > 0 &&
           bytes <= (path == CollectivePath::kDirect ? kMaxDirectBytes : kUsualDirectBytes);
  }

  /// `plan` lists the call's rounds, if it needs any.
  void run(const Request& request, Call& call, u32 lane,
           const std::function<void(Schedule)>& plan) {
    std::shared_ptr<void> range;
    if (call.device.is_cuda()) range = gpu::trace([&] { return describe_call(request, call); });
    const bool goes_direct = is_direct(request, call);
    if (goes_direct) {
      run_direct(request, call);
    } else {
      plan(Schedule(call, group.rank, group.ranks));
      lanes[lane]->run(call);
    }
    if (call.cut.rows == 0) return;
    const std::lock_guard lock(mutex);
    counts.tensor_bytes += call.bytes_of(call.cut.rows);
    if (goes_direct) {
      ++counts.direct_calls;
    } else if (call.is_raw()) {
      ++counts.raw_calls;
    } else {
      ++(call.codec.is_lossy() ? counts.lossy_calls : counts.lossless_calls);
    }
  }

  void run_direct(const Request& request, const Call& call) {
    if (call.produce) call.produce(call.cut.rows);
    const DTypeTraits& traits = traits_of(call.dtype);
    DirectCall direct{};
    direct.input = static_cast<const std::byte*>(request.inputs[0].data);
    for (std::size_t i = 0; i < call.outputs.size(); ++i)
      direct.outputs[i] = call.outputs[i].data();
    direct.bytes = call.bytes_of(call.cut.rows);
    direct.signature = call.signature;
    direct.number = request.reduction ? traits.number : Number::kOpaque;
    direct.divisor = call.op == Operator::kAverage ? static_cast<float>(group.ranks) : 1;
    direct.number_bytes = traits.number_bytes;
    direct.nan = traits.nan;
    lanes[0]->run(direct, call.device, call.stream);
  }

  const pid_t process = getpid();
  Group group;
  Watchdog watchdog;
  std::array<std::unique_ptr<Lane>, kLanes> lanes;
  std::mutex mutex;
  CollectiveCounts counts;
};

Communicator::Communicator(std::string_view address, int rank, int ranks,
                           const CommunicatorOptions& options)
    : state_(std::make_unique<State>(address, rank, ranks, options)) {
  if (!options.device.is_cuda()) return;
  try {
    state_->lanes[0]->prepare(options.device);
  } catch (const Error& error) {
    abort(error.what());
    throw;
  }
}

Communicator::~Communicator() {
  // A forked child has neither the shared memory nor the watchdog's thread.
  // NOLINTNEXTLINE(bugprone-unused-return-value): so nothing there may be freed.
  if (state_->process != getpid()) static_cast<void>(state_.release());
}

int Communicator::rank() const { return static_cast<int>(state_->group.rank); }
int Communicator::ranks() const { return static_cast<int>(state_->group.ranks); }

void Communicator::all_reduce(const TensorView& input, const TensorView& output,
                              Reduction reduction, const CollectiveOptions& options,
                              const AllReduceHooks& hooks) {
  const bool is_sum = reduction == Reduction::kSum || reduction == Reduction::kAverage;
  const Request request{.name = "all_reduce",
                        .inputs = {&input, 1},
                        .outputs = {&output, 1},
                        .options = options,
                        .reduction = reduction,
                        .shards = Schedule::shards_for_all_reduce(ranks()),
                        .has_direct_kernel = is_sum && takes_every_lossy_codec(input.dtype)};
  Call call = state_->begin(request);
  check_overlaps(request, [](std::size_t) { return 0; });
  const u64 bytes = call.bytes_of(call.cut.rows);
  if (hooks.produce && bytes > 0) {
    const u64 last_axis = input.shape.empty() ? 1 : input.shape.back();
    call.produce = [&, last_axis](u64 rows) {
      hooks.produce(static_cast<std::int64_t>(ceil_div(rows * call.cut.width, last_axis)));
    };
  }
  void* lost = call.codec.is_lossy() ? hooks.lost : nullptr;
  if (lost != hooks.lost && input.device.is_cuda()) {
    const gpu::Scope scope(input.device);
    gpu::clear(hooks.lost, bytes, options.stream);
  } else if (lost != hooks.lost) {
    std::fill_n(static_cast<std::byte*>(hooks.lost), bytes, std::byte{});
  }
  state_->run(request, call, 0,
              [&](Schedule plan) { plan.all_reduce(input.data, output.data, lost); });
}

void Communicator::reduce_scatter(Tensors inputs, const TensorView& output, Reduction reduction,
                                  const CollectiveOptions& options) {
  const Request request{"reduce_scatter", inputs, {&output, 1}, options, reduction};
  state_->check_count(request.name, inputs);
  Call call = state_->begin(request);
  check_overlaps(request, [&](std::size_t) { return rank(); });
  state_->run(request, call, 0, [&](Schedule plan) { plan.reduce_scatter(inputs, output.data); });
}

void Communicator::all_gather(const TensorView& input, Tensors outputs,
                              const CollectiveOptions& options) {
  const Request request{.name = "all_gather",
                        .inputs = {&input, 1},
                        .outputs = outputs,
                        .options = options,
                        .has_direct_kernel = true};
  state_->check_count(request.name, outputs);
  Call call = state_->begin(request);
  check_overlaps(request, [&](std::size_t output) { return output == state_->group.rank ? 0 : 1; });
  state_->run(request, call, 0, [&](Schedule plan) { plan.all_gather(input.data, outputs); });
}

void Communicator::all_to_all(Tensors inputs, Tensors outputs, const CollectiveOptions& options) {
  const Request request{"all_to_all", inputs, outputs, options};
  state_->check_count(request.name, inputs);
  state_->check_count(request.name, outputs);
  Call call = state_->begin(request);
  check_overlaps(request, [](std::size_t output) { return output; });
  state_->run(request, call, 0, [&](Schedule plan) { plan.all_to_all(inputs, outputs); });
}

void Communicator::broadcast(const TensorView& tensor, int root, const CollectiveOptions& options) {
  const u32 from = state_->checked_peer(root, true);
  const Request request{"broadcast", {}, {&tensor, 1}, options, {}, root};
  Call call = state_->begin(request);
  // The root keeps its tensor even if the call fails.
  if (root == rank() && !call.codec.is_lossy()) call.outputs.clear();
  state_->run(request, call, 0, [&](Schedule plan) { plan.broadcast(tensor.data, from); });
}

void Communicator::send(const TensorView& tensor, int to, const CollectiveOptions& options) {
  const u32 lane = State::sending_lane(state_->checked_peer(to, false));
  const Request request{"a transfer", {&tensor, 1}, {}, options};
  Call call = state_->begin(request);
  state_->run(request, call, lane, [&](Schedule plan) { plan.send(tensor.data); });
}

void Communicator::receive(const TensorView& tensor, int from, const CollectiveOptions& options) {
  const u32 sender = state_->checked_peer(from, false);
  const Request request{"a transfer", {}, {&tensor, 1}, options};
  Call call = state_->begin(request);
  state_->run(request, call, State::receiving_lane(sender),
              [&](Schedule plan) { plan.receive(tensor.data, sender); });
}

void Communicator::check() const { state_->check_usable(); }

void Communicator::abort(std::string_view reason) {
  if (state_->process == getpid()) state_->group.abort(reason);
}

CollectiveCounts Communicator::counts() const {
  const std::lock_guard lock(state_->mutex);
  return state_->counts;
}

}  // namespace widelane
