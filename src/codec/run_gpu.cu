// Jobs on the GPU, with one launch for each chunk coder and kernel variant among them. The table of
// jobs reaches the device as a kernel argument: a CUDA graph keeps a copy of that, so no host
// memory has to stay alive.
#include <algorithm>
#include <utility>

#include "codec/launch.cuh"

namespace widelane {
namespace {

struct TablePage {
  static constexpr u32 kJobs = 64;
  Job jobs[kJobs];
};

__global__ void write_table(const __grid_constant__ TablePage page, u32 count, Job* table) {
  copy_to_shared(table, page.jobs, count * sizeof(Job));
}

void upload(std::span<const Job> jobs, Job* table, Stream stream) {
  TablePage page{};
  for (std::size_t first = 0; first < jobs.size(); first += TablePage::kJobs) {
    const auto count = static_cast<u32>(lesser<std::size_t>(jobs.size() - first, TablePage::kJobs));
    std::copy_n(&jobs[first], count, page.jobs);
    gpu::launch(write_table, {1, 256}, stream, page, count, table + first);
  }
}

void launch(std::span<Job> alike, Direction direction, Job* table, Stream stream) {
  u32 chunks = 0;
  u32 chunk_bytes = 0;
  for (Job& job : alike) {
    job.ahead = std::exchange(chunks, chunks + job.count);
    chunk_bytes = greater(chunk_bytes, job.layout.chunk_bytes);
  }
  if (chunks == 0) return;
  const ChunkCoder& coder = chunk_coder_of(alike[0].layout);
  if (alike.size() > 1) upload(alike, table, stream);
  const Jobs jobs{alike[0], table, static_cast<u32>(alike.size()), chunks};
  if (direction == Direction::kEncode) {
    coder.launch_encode(jobs, chunk_bytes, stream);
  } else {
    coder.launch_decode(jobs, chunk_bytes, stream);
  }
  gpu::check_launch();
}

// Jobs for which this is equal can share a launch.
std::pair<Coder, u32> kernel_of(const Job& job) {
  return {job.layout.coder, chunk_coder_of(job.layout).kernel_variant(job.layout)};
}

}  // namespace

void run_on_gpu(std::span<Job> jobs, Direction direction, Job* table, Stream stream) {
  if (jobs.size() == 1) return launch(jobs, direction, table, stream);
  // A stream runs one launch after another, so they can all reuse the same table.
  for (auto first = jobs.begin(); first != jobs.end();) {
    const auto kernel = kernel_of(*first);
    const auto last =
        std::partition(first, jobs.end(), [&](const Job& job) { return kernel_of(job) == kernel; });
    launch({first, last}, direction, table, stream);
    first = last;
  }
}

}  // namespace widelane
