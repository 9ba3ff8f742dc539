// The shared memory holds, in this order: Control, each rank's DirectBox, each rank's outbox for
// collectives, and an outbox for each ordered pair of ranks.
#include "collectives/group.hpp"

#include <poll.h>
#include <sys/syscall.h>

#include <algorithm>
#include <thread>

#include "collectives/piece_sizes.hpp"
#include "collectives/shared_memory.hpp"
#include "core/clock.hpp"
#include "core/gpu.hpp"
#include "core/units.hpp"
#include "widelane/interrupt.hpp"

// Release wheels are built with headers that are older than this system call.
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434  // NOLINT(readability-identifier-naming)
#endif

namespace widelane::collectives {
namespace {

// The largest size of a page, so that regions which are pinned apart never share one.
constexpr u64 kPageBytes = 64 << 10;
constexpr u64 kLeastPieceBytes = 4 << 10;
constexpr u64 kMostPieceBytes = 16 << 20;

constexpr u64 whole_pages(u64 bytes) { return ceil_div(bytes, kPageBytes) * kPageBytes; }

constexpr u64 kBoxesOffset = whole_pages(sizeof(Control));

u32 checked_rank(int rank, int ranks) {
  if (ranks < 2 || ranks > kMaxRanks) {
    throw Error("a communicator has 2 to " + std::to_string(kMaxRanks) + " ranks, not " +
                std::to_string(ranks));
  }
  if (rank < 0 || rank >= ranks)
    throw Error("there is no rank " + std::to_string(rank) + " among " + std::to_string(ranks));
  return rank;
}

double checked_timeout(double seconds) {
  if (!(seconds > 0)) throw Error("the timeout must be above 0 seconds");
  return std::min(seconds, 1e9);  // In nanoseconds, that still fits 64 bits.
}

u64 checked_piece_bytes(u64 asked, u32 ranks) {
  if (asked == 0) return default_piece_bytes(ranks);
  if (asked < kLeastPieceBytes || asked > kMostPieceBytes)
    throw Error("piece_bytes must be from 4 KiB to 16 MiB, not " + std::to_string(asked));
  return asked;
}

std::string name_of_rank(u32 rank) { return "rank " + std::to_string(rank); }

template <std::size_t kSize>
void write_text(char (&to)[kSize], std::string_view text) {
  // Cut before a character, and not inside one.
  std::size_t length = std::min(text.size(), kSize - 1);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  to[text.copy(to, length)] = '\0';
}

template <std::size_t kSize>
std::string read_text(const char (&from)[kSize]) {
  return {from, strnlen(from, kSize)};
}

// Yields at first, as another rank usually answers within microseconds, and then sleeps.
void pause_after(double seconds_waited) {
  if (seconds_waited < 200e-6) return std::this_thread::yield();
  std::this_thread::sleep_for(Seconds(std::min(seconds_waited / 16, 1e-3)));
}

}  // namespace

Group::Group(std::string_view address, int own_rank, int all_ranks,
             const CommunicatorOptions& options)
    : rank(checked_rank(own_rank, all_ranks)),
      ranks(all_ranks),
      timeout_seconds(checked_timeout(options.timeout_seconds)),
      piece_bytes(checked_piece_bytes(options.piece_bytes, ranks)),
      part_bytes(whole_pages(piece_bytes + piece_bytes / 16)) {
  const Descriptor file = open_rendezvous(address);
  memory_ = map_shared(file, outbox_offset(ranks, 0));
  try {
    join();
  } catch (const Interrupted&) {
    abort("it was interrupted");
    throw;
  }
}

void Group::join() {
  RankState::Settings& own = own_state().settings;
  if (std::atomic_ref(own.process).exchange(getpid()) != 0)
    throw Error("this Rendezvous already has a " + name_of_rank(rank));
  own.ranks = ranks;
  own.piece_bytes = piece_bytes;
  release(own.has_joined, 1U);
  const auto describe = [](u32 which, const RankState::Settings& settings) {
    return name_of_rank(which) + " has " + std::to_string(settings.ranks) +
           " ranks and pieces of " + format_bytes(settings.piece_bytes);
  };
  for (u32 peer = 0; peer < ranks; ++peer) {
    RankState::Settings& other = control().ranks[peer].settings;
    wait({{{&other.has_joined, peer}}}, 1);
    if (other.ranks != own.ranks || other.piece_bytes != own.piece_bytes) {
      abort("the ranks disagree: " + describe(rank, own) + ", and " + describe(peer, other));
      check();
    }
    // Where the kernel has no such call, an exit shows as silence.
    if (other.process != own.process)
      processes_[peer] = Descriptor(static_cast<int>(syscall(SYS_pidfd_open, other.process, 0)));
  }
}

u64 Group::outbox_offset(u32 writer, u32 reader) const {
  const u64 start = kBoxesOffset + whole_pages(ranks * sizeof(DirectBox));
  const u64 parts =
      writer == reader ? writer * (ranks - 1) : ranks * (ranks - 1) + writer * ranks + reader;
  return start + parts * kSlots * part_bytes;
}

DirectBox* Group::direct_boxes() const {
  return reinterpret_cast<DirectBox*>(memory_.get() + kBoxesOffset);
}

Outbox Group::outbox(u32 writer, u32 reader) const {
  const u32 parts = writer == reader ? ranks - 1 : 1;
  return {&control().outboxes[writer][reader],
          {memory_.get() + outbox_offset(writer, reader), kSlots * parts * part_bytes},
          parts,
          part_bytes};
}

void Group::pin(const Outbox& outbox, Device device) {
  const std::lock_guard lock(mutex_);
  for (const auto region : {std::span(memory_.get(), outbox_offset(0, 0)), outbox.memory}) {
    if (!pinned_.contains(region.data())) pinned_[region.data()] = gpu::pin(region, device);
  }
}

void Group::note_exits() const {
  std::array<pollfd, kMaxRanks> polled{};
  for (u32 peer = 0; peer < ranks; ++peer) polled[peer] = {processes_[peer].get(), POLLIN, 0};
  if (poll(polled.data(), ranks, 0) <= 0) return;
  for (u32 peer = 0; peer < ranks; ++peer) {
    if ((polled[peer].revents & POLLIN) != 0) release(control().ranks[peer].has_ended, 1U);
  }
}

void Group::fail(Cause cause, u32 peer, Signature own_call, Signature other_call) const {
  if (has_failed()) return;
  Failure& failure = control().failure;
  release(failure.calls[rank][peer][0], own_call);
  release(failure.calls[rank][peer][1], other_call);
  u32 none = 0;
  std::atomic_ref(failure.code).compare_exchange_strong(none, Failure::code_of(cause, rank, peer));
}

void Group::abort(std::string_view reason) {
  const std::lock_guard lock(mutex_);
  if (has_failed()) return;
  write_text(own_state().reason, reason);
  fail(Cause::kAborted, rank);
}

void Group::check() const {
  if (acquire(own_state().status) != Status::kOk) fail(Cause::kDamage, rank);
  Failure& failure = control().failure;
  const u32 code = acquire(failure.code);
  if (code == 0) return;
  const u32 reporter = (code >> 8) % kMaxRanks;
  const u32 peer = (code >> 16) % kMaxRanks;
  std::string cause;
  switch (static_cast<Cause>(code & 0xFF)) {
    case Cause::kSilent:
      cause = name_of_rank(peer) + " has not answered for " + format_number(timeout_seconds) + " s";
      break;
    case Cause::kEnded:
      cause = name_of_rank(peer) + " has ended, or has closed its communicator";
      break;
    case Cause::kOtherCall:
      cause =
          "the ranks disagree: " + call_of(reporter, acquire(failure.calls[reporter][peer][0])) +
          ", and " + call_of(peer, acquire(failure.calls[reporter][peer][1]));
      break;
    case Cause::kDamage:
      cause = "a frame was damaged on its way to " + name_of_rank(reporter);
      break;
    case Cause::kNone:
    case Cause::kAborted:
      cause = name_of_rank(reporter) + " gave up: " + read_text(control().ranks[reporter].reason);
      break;
  }
  throw Error("the communicator has failed: " + cause);
}

void Group::inspect(std::span<const PeerFlag> flags, u32 wanted, double seconds,
                    const std::function<bool()>& is_still_waiting) const {
  for (const auto& [word, peer] : flags) {
    // In this order, since a rank may write its last flag and then end.
    const bool has_ended = acquire(control().ranks[peer].has_ended) != 0;
    const u32 found = acquire(*word);
    if (found == wanted) continue;
    const bool is_other_call = found != 0 && wanted != 0;
    const bool is_hopeless = is_other_call || has_ended || seconds > timeout_seconds;
    if (!is_hopeless || !is_still_waiting()) continue;
    if (is_other_call) return fail(Cause::kOtherCall, peer, wanted, found);
    return fail(has_ended ? Cause::kEnded : Cause::kSilent, peer);
  }
}

void Group::wait(std::span<const PeerFlag> flags, u32 wanted) const {
  const auto has_come = [wanted](const PeerFlag& flag) { return acquire(*flag.word) == wanted; };
  for (const double start = now(); !std::ranges::all_of(flags, has_come);) {
    const double waited = now() - start;
    if (waited > 1e-3) {
      note_exits();
      inspect(flags, wanted, waited, [] { return true; });
      check_interrupt();
    }
    check();
    pause_after(waited);
  }
}

void Group::remember(Signature call, const std::function<std::string()>& describe) {
  auto& calls = own_state().calls;
  RankState::CallText& entry = calls[call % std::size(calls)];
  if (acquire(entry.signature) == call) return;
  const std::string text = describe();
  const std::lock_guard lock(mutex_);
  write_text(entry.text, text);
  release(entry.signature, call);
}

std::string Group::call_of(u32 caller, Signature call) const {
  auto& calls = control().ranks[caller].calls;
  RankState::CallText& entry = calls[call % std::size(calls)];
  const bool is_known = acquire(entry.signature) == call;
  return name_of_rank(caller) + " has " + (is_known ? read_text(entry.text) : "another call");
}

}  // namespace widelane::collectives
