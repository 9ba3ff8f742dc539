// Attention on the CPU. A task attends some queries of one head over a run of pages. The tasks'
// partial results are merged by their log-sum-exps, which loses nothing.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <memory>

#include "attention/kernel.hpp"
#include "attention/sequence.hpp"
#include "codec/fixed/arithmetic.hpp"
#include "core/cpu_level.hpp"
#include "core/threads.hpp"
#include "widelane/codec.hpp"

namespace widelane::attention {
namespace {

constexpr u32 kTasksAThread = 8;
// This many queries stay in the L1 cache while a page stays in L2.
constexpr std::int64_t kMostQueries = 8 * kQueries;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

AttendPage* kernel() {
#ifdef __x86_64__
  if (cpu_level() == CpuLevel::kAvx512) return avx512::attend_page;
  if (cpu_level() == CpuLevel::kAvx2) return avx2::attend_page;
#endif
  return baseline::attend_page;
}

/// Some queries of one head.
struct Block {
  std::int64_t row, head, first_query, queries;
  std::size_t first_task, tasks;
};

struct Task {
  std::size_t block, first_page, last_page;
  /// The index in `partials_` of its first group of four queries.
  std::size_t group;
};

class Run {
 public:
  Run(std::span<const Reached> reaches, const TensorView& queries, const TensorView& outputs)
      : reaches_(reaches),
        queries_(queries),
        outputs_(outputs),
        query_strides_(byte_strides(queries, 4, "the queries")),
        output_strides_(byte_strides(outputs, 4, "the outputs")),
        channels_(queries.shape[3]),
        group_floats_(ceil_div(channels_, kTileColumns) * kQueries * kTileColumns) {
    const std::int64_t heads = queries.shape[1], each = queries.shape[2];
    std::size_t passes = 0;
    for (const Reached& reach : reaches)
      passes +=
          (pages_of(reach).second - pages_of(reach).first) * heads * ceil_div(each, kMostQueries);
    bytes_ = passes * kPageTokens * channels_;
    const std::size_t run = ceil_div<std::size_t>(passes + 1, kTasksAThread * cpu_threads());
    std::size_t groups = 0;
    for (std::int64_t i = 0; i < std::ssize(reaches) * heads; ++i) {
      const auto [first, last] = pages_of(reaches[i / heads]);
      for (std::int64_t query = 0; query < each; query += kMostQueries) {
        Block block{i / heads,     i % heads, query, std::min(kMostQueries, each - query),
                    tasks_.size(), 0};
        for (std::size_t page = first; page < last; page += run, ++block.tasks) {
          tasks_.push_back({blocks_.size(), page, std::min(page + run, last), groups});
          groups += ceil_div<std::size_t>(block.queries, kQueries);
        }
        blocks_.push_back(block);
      }
    }
    sums_ = std::make_unique_for_overwrite<float[]>(groups * group_floats_);
    for (std::size_t i = 0; i < groups; ++i)
      partials_.push_back({{kMinusInfinity, kMinusInfinity, kMinusInfinity, kMinusInfinity},
                           {},
                           &sums_[i * group_floats_]});
  }

  void carry_out(float scale, float* log_sum_exps) {
    const auto finish = [&](const Block& block) {
      for (std::int64_t query = 0; query < block.queries; ++query)
        merge(block, query, log_sum_exps);
    };
    for (const Block& block : blocks_) {
      if (block.tasks == 0) finish(block);
    }
    // The task that finishes a block last merges it, while other threads are still working.
    std::vector<std::atomic<std::size_t>> done(blocks_.size());
    const auto task = [&](std::size_t i) {
      const std::size_t block = tasks_[i].block;
      attend(tasks_[i], scale);
      if (++done[block] == blocks_[block].tasks) finish(blocks_[block]);
    };
    parallel_for(tasks_.size(), bytes_, task, caller_idle_seconds());
  }

 private:
  /// How long the calling thread leaves the tasks to others. It runs the model next, which is
  /// slower if pages have flushed its core's caches. With many threads, it is worth making this
  /// call up to kSpared seconds longer to avoid that.
  [[nodiscard]] double caller_idle_seconds() const {
    constexpr double kSpared = 150e-6;
    return cpu_threads() >= 8 && bytes_ >= 4 << 20 ? kSpared * cpu_threads() : 0;
  }

  static std::pair<std::size_t, std::size_t> pages_of(const Reached& reach) {
    if (reach.sequence == nullptr) return {};
    const auto& pages = reach.sequence->pages;
    return {std::ranges::upper_bound(pages, reach.first, {}, &Page::last) - pages.begin(),
            pages.size()};
  }

  /// The index of a query's channel within its group of four queries.
  static std::size_t place_of(std::int64_t query, u32 channel) {
    return (channel / kTileColumns * kQueries + query % kQueries) * kTileColumns +
           channel % kTileColumns;
  }

  static std::byte* row_of(const TensorView& view, const Shape& strides, const Block& block,
                           std::int64_t query) {
    return static_cast<std::byte*>(view.data) + block.row * strides[0] + block.head * strides[1] +
           (block.first_query + query) * strides[2];
  }

  void attend(const Task& task, float scale) {
    const Block& block = blocks_[task.block];
    const auto groups = ceil_div<std::size_t>(block.queries, kQueries);
    alignas(64) float queries[kMostQueries * kMostChannels];
    std::fill_n(queries, groups * group_floats_, 0.0F);
    std::fill_n(partials_[task.group].outputs, groups * group_floats_, 0.0F);
    fixed::with_float(traits_of(queries_.dtype).number, [&]<class Float>(Float) {
      using Bits = typename Float::Bits;
      for (std::int64_t query = 0; query < block.queries; ++query) {
        const std::byte* row = row_of(queries_, query_strides_, block, query);
        for (u32 i = 0; i < channels_; ++i) {
          queries[query / kQueries * group_floats_ + place_of(query, i)] =
              scale * Float::widen(load<Bits>(row + i * sizeof(Bits)));
        }
      }
    });
    const auto& [sequence, first] = reaches_[block.row];
    for (std::size_t page = task.first_page; page < task.last_page; ++page) {
      HeadPage own = sequence->pages[page].of_head(sequence->form, block.head, first);
      if (page + 1 < task.last_page) {
        own.next_keys = sequence->pages[page + 1].of_head(sequence->form, block.head, first).keys;
      }
      for (std::size_t i = 0; i < groups; ++i)
        kernel()(own, queries + i * group_floats_, partials_[task.group + i]);
    }
  }

  void merge(const Block& block, std::int64_t query, float* log_sum_exps) const {
    const auto tasks = std::span(tasks_).subspan(block.first_task, block.tasks);
    const auto partial_of = [&](const Task& task) -> const Partial& {
      return partials_[task.group + query / kQueries];
    };
    double peak = kMinusInfinity;
    for (const Task& task : tasks)
      peak = std::max<double>(peak, partial_of(task).peaks[query % kQueries]);
    double total = 0;
    double sums[kMostChannels];
    std::fill_n(sums, group_floats_ / kQueries, 0);
    for (const Task& task : tasks) {
      const Partial& partial = partial_of(task);
      const double weight = std::exp(partial.peaks[query % kQueries] - peak);
      total += weight * partial.sums[query % kQueries];
      for (u32 left = 0; left < channels_; left += kTileColumns) {
        const float* strip = partial.outputs + place_of(query, left);
        for (u32 i = 0; i < kTileColumns; ++i) sums[left + i] += weight * strip[i];
      }
    }
    const std::int64_t index = (block.row * queries_.shape[1] + block.head) * queries_.shape[2] +
                               block.first_query + query;
    store(log_sum_exps + index, static_cast<float>(peak + std::log(total)));
    std::byte* row = row_of(outputs_, output_strides_, block, query);
    const DTypeTraits& traits = traits_of(outputs_.dtype);
    fixed::with_float(traits.number, [&]<class Float>(Float) {
      using Bits = typename Float::Bits;
      for (u32 i = 0; i < channels_; ++i) {
        const auto value = static_cast<float>(tasks.empty() ? 0 : sums[i] / total);
        store(row + i * sizeof(Bits),
              std::isfinite(value) ? fixed::saturate<Float>(value) : static_cast<Bits>(traits.nan));
      }
    });
  }

  std::span<const Reached> reaches_;
  const TensorView& queries_;
  const TensorView& outputs_;
  Shape query_strides_, output_strides_;
  u32 channels_;
  std::size_t group_floats_;
  std::size_t bytes_ = 0;
  std::vector<Block> blocks_;
  std::vector<Task> tasks_;
  std::vector<Partial> partials_;
  std::unique_ptr<float[]> sums_;
};

}  // namespace

void attend_on_cpu(std::span<const Reached> reaches, const TensorView& queries, float scale,
                   const TensorView& outputs, float* log_sum_exps) {
  Run(reaches, queries, outputs).carry_out(scale, log_sum_exps);
}

}  // namespace widelane::attention
