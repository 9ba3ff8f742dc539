#include "files/parallel_read.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>

#include "core/host_memory.hpp"
#include "core/streams.hpp"
#include "core/threads.hpp"
#include "files/record_content.hpp"
#include "format/errors.hpp"
#include "link/pinned_pool.hpp"
#include "widelane/codec.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/link.hpp"

namespace widelane::files {
namespace {

constexpr std::size_t kMostThreads = 8;
constexpr std::size_t kPlainTaskBytes = 8 << 20;

}  // namespace

/// One thread's buffer and stream. Each task ends with the stream idle.
class ParallelRead::Worker {
 public:
  Worker(Device device, std::size_t buffer_bytes)
      : scope_(device), device_(device), stream_(borrow_stream(device)) {
    if (device.is_cuda()) {
      pinned_ = PinnedBlock(buffer_bytes);
    } else {
      pageable_ = recycled_memory(buffer_bytes);
    }
  }

  void perform(const Task& task) {
    if (task.record != nullptr) {
      return within(record_at(task.record->head_offset), [&] { read_record(task); });
    }
    const Copy& copy = task.copies[0];
    if (!device_.is_cuda()) return InputFile(*task.path).read(copy.offset, copy.target);
    InputFile(*task.path).read(copy.offset, buffer(copy.target.size()));
    deliver(buffer(copy.target.size()), copy.target);
  }

 private:
  [[nodiscard]] std::span<std::byte> buffer(std::size_t bytes) const {
    return {device_.is_cuda() ? pinned_.data() : pageable_.get(), bytes};
  }

  void read_record(const Task& task) {
    const RecordHead& head = task.record->head;
    const std::span<std::byte> payload = buffer(head.payload_bytes);
    read_payload(*task.pack, task.record->head_offset, head, payload);
    const std::span<std::byte> first = task.copies[0].target;
    const bool is_plain_frame =
        head.type == RecordType::kFrame && (head.flags & (kBigEndian | kFortranOrder)) == 0;
    if (is_plain_frame && task.copies.size() == 1 && first.size() == head.content_bytes) {
      const Frame frame = frame_in(head, payload);
      return decode(frame, {first.data(), frame.info().dtype, frame.info().shape, device_},
                    *stream_);
    }
    const std::span<const std::byte> content = content_of(head, payload, content_);
    for (const Copy& copy : task.copies)
      deliver(content.subspan(copy.offset, copy.target.size()), copy.target);
  }

  void deliver(std::span<const std::byte> bytes, std::span<std::byte> target) const {
    if (device_.is_cuda()) {
      gpu::copy(target.data(), bytes.data(), bytes.size(), *stream_);
      gpu::synchronize(*stream_);
    } else {
      std::memcpy(target.data(), bytes.data(), bytes.size());
    }
  }

  gpu::Scope scope_;
  Device device_;
  std::shared_ptr<const Stream> stream_;
  PinnedBlock pinned_;
  std::shared_ptr<std::byte> pageable_;
  std::vector<std::byte> content_;
};

void ParallelRead::add(const std::filesystem::path& file, std::uint64_t offset,
                       std::span<std::byte> target) {
  if (!device_.is_cuda()) prefer_huge_pages(target.data(), target.size());
  for (std::size_t at = 0; at < target.size(); at += kPlainTaskBytes) {
    const auto part = target.subspan(at, std::min(kPlainTaskBytes, target.size() - at));
    tasks_.push_back({.path = &file, .copies = {{offset + at, part}}});
  }
}

void ParallelRead::add(const InputFile& pack, std::span<const ContentRecord> records,
                       std::uint64_t offset, std::span<std::byte> target) {
  auto record = std::ranges::upper_bound(records, offset, {}, &ContentRecord::content_end);
  for (; !target.empty(); ++record) {
    if (record == records.end()) throw FormatError("a tensor lies past the end of its member");
    const std::uint64_t ahead = record->content_end - offset;
    const auto part = target.first(std::min<std::uint64_t>(ahead, target.size()));
    const auto [known, is_new] = task_of_.emplace(&*record, tasks_.size());
    if (is_new) tasks_.push_back({.pack = &pack, .record = &*record});
    tasks_[known->second].copies.push_back({record->head.content_bytes - ahead, part});
    offset += part.size();
    target = target.subspan(part.size());
  }
}

void ParallelRead::run() const {
  if (tasks_.empty()) return;
  const std::size_t buffer_bytes =
      std::ranges::max_element(tasks_, {}, &Task::file_bytes)->file_bytes();
  std::size_t threads =
      std::min({tasks_.size(), kMostThreads, static_cast<std::size_t>(cpu_threads())});
  while (threads > 1 && device_.is_cuda() && !pinned_pool_can_spare(threads * buffer_bytes))
    threads /= 2;
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr failure;
  on_threads(threads, [&](std::size_t /*thread*/) {
    try {
      Worker worker(device_, buffer_bytes);
      for (std::size_t i = next++; i < tasks_.size(); i = next++) {
        widelane::check_interrupt();
        worker.perform(tasks_[i]);
      }
    } catch (...) {
      next = tasks_.size();
      const std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace widelane::files
