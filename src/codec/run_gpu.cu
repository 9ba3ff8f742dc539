// Jobs on the GPU: one launch for each kind of number among them. Their table arrives as a kernel's
// argument, which a CUDA graph keeps and which needs no host memory to stay alive.
#include <algorithm>
#include <tuple>
#include <utility>

#include "codec/launch.cuh"

namespace widelane {
namespace {

struct TablePage {
  static constexpr u32 kJobs = 64;
  Job jobs[kJobs];
};

__global__ void write_table(const __grid_constant__ TablePage page, u32 count, Job* table) {
  share_table(table, page.jobs, count * sizeof(Job));
}

void upload(std::span<const Job> jobs, Job* table, cudaStream_t stream) {
  TablePage page{};
  for (std::size_t first = 0; first < jobs.size(); first += TablePage::kJobs) {
    const auto count = static_cast<u32>(lesser<std::size_t>(jobs.size() - first, TablePage::kJobs));
    std::copy_n(&jobs[first], count, page.jobs);
    write_table<<<1, 256, 0, stream>>>(page, count, table + first);
  }
}

void launch(std::span<Job> alike, Direction direction, Job* table, cudaStream_t stream) {
  u32 chunks = 0;
  u32 chunk_bytes = 0;
  for (Job& job : alike) {
    job.ahead = std::exchange(chunks, chunks + job.count);
    chunk_bytes = greater(chunk_bytes, job.layout.chunk_bytes);
  }
  if (alike.size() > 1) upload(alike, table, stream);
  const Jobs jobs{alike[0], table, static_cast<u32>(alike.size()), chunks};
  if (jobs.first.layout.kind == Codec::Kind::kRaw) {
    launch_raw(jobs, direction, stream);
  } else if (jobs.first.layout.kind == Codec::Kind::kFixed) {
    launch_fixed(jobs, chunk_bytes, direction, stream);
  } else if (jobs.first.layout.in_panels) {
    (direction == Direction::kEncode ? launch_panels_encode : launch_panels_decode)(jobs, stream);
  } else if (jobs.first.layout.has_strings()) {
    (direction == Direction::kEncode ? launch_floats_encode : launch_floats_decode)(
        jobs, chunk_bytes, stream);
  } else {
    (direction == Direction::kEncode ? launch_planes_encode : launch_planes_decode)(jobs, stream);
  }
  gpu::check_launch();
}

// Jobs with equal results can share a launch.
std::tuple<Number, bool, bool> kernel_of(const Job& job) {
  const bool any_number = job.layout.in_panels || job.layout.kind == Codec::Kind::kRaw;
  return {any_number ? Number::kOpaque : job.layout.number, job.layout.in_panels,
          job.layout.is_picture()};
}

}  // namespace

void run_on_gpu(std::span<Job> jobs, Direction direction, Job* table, Stream stream) {
  // Launches on one stream take turns, so they can all use the same table.
  for (auto first = jobs.begin(); first != jobs.end();) {
    const auto kernel = kernel_of(*first);
    const auto last =
        std::partition(first, jobs.end(), [&](const Job& job) { return kernel_of(job) == kernel; });
    launch({first, last}, direction, table, static_cast<cudaStream_t>(stream.handle));
    first = last;
  }
}

}  // namespace widelane
