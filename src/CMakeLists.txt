# `widelane_core` is static, for the command, the Python module and the tests, which may use internal
# headers. `widelane` is the same objects as the shared library that is installed. Both hold all the
# components that cmake/Components.cmake has chosen.
add_library(widelane_settings INTERFACE)
target_include_directories(widelane_settings INTERFACE ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(widelane_settings INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

add_library(widelane_objects OBJECT)
target_link_libraries(widelane_objects PRIVATE widelane_settings)

# Adds the files after ALWAYS, and those after WITH_CUDA or WITHOUT_CUDA, to the library.
function(widelane_sources)
  cmake_parse_arguments(PARSE_ARGV 0 files "" "" "ALWAYS;WITH_CUDA;WITHOUT_CUDA")
  if(WIDELANE_HAS_CUDA)
    target_sources(widelane_objects PRIVATE ${files_ALWAYS} ${files_WITH_CUDA})
  else()
    target_sources(widelane_objects PRIVATE ${files_ALWAYS} ${files_WITHOUT_CUDA})
  endif()
endfunction()

# The component core.
widelane_sources(
  ALWAYS
    codec/batch.cpp
    codec/calibrated/audit.cpp
    codec/calibrated/basis.cpp
    codec/calibrated/binding.cpp
    codec/calibrated/blas.cpp
    codec/calibrated/by_video.cpp
    codec/calibrated/on_cpu.cpp
    codec/calibrated/outliers.cpp
    codec/calibrated/rate.cpp
    codec/calibrated/residence.cpp
    codec/calibrated/tables.cpp
    codec/chunk_coders.cpp
    codec/job.cpp
    codec/run_cpu.cpp
    codec/video/clip_coder.cpp
    codec/video/engines.cpp
    codec/video/executor.cpp
    codec/video/frames.cpp
    codec/video/self_test.cpp
    codec/video/software_decoder.cpp
    codec/video/software_encoder.cpp
    codec/video/software_module.cpp
    core/buffer.cpp
    core/cpu_level.cpp
    core/dtype.cpp
    core/host_memory.cpp
    core/interrupt.cpp
    core/shared_library.cpp
    core/streams.cpp
    core/strided.cpp
    core/threads.cpp
    core/units.cpp
    format/checksum.cpp
    format/clips.cpp
    format/codec.cpp
    format/errors.cpp
    format/frame.cpp
    format/header.cpp
    format/kv_frame.cpp
    format/layout.cpp
    format/packet.cpp
    format/panels.cpp
    format/profile.cpp
    format/safetensors_header.cpp
    format/tensor_entry.cpp
    format/tiling.cpp
    link/blocks.cpp
    link/calls.cpp
    link/decoder.cpp
    link/direct.cpp
    link/encoder.cpp
    link/estimates.cpp
    link/kv.cpp
    link/kv_stages.cpp
    link/kv_workspace.cpp
    link/live.cpp
    link/measure.cpp
    link/pages.cpp
    link/pinned_pool.cpp
    link/pipeline.cpp
    link/plan.cpp
    link/routes.cpp
    link/transfer.cpp
    link/transport.cpp
  WITH_CUDA
    codec/bounded/decode.cu
    codec/bounded/encode.cu
    codec/calibrated/cublas.cpp
    codec/calibrated/kernels.cu
    codec/fixed/kernels.cu
    codec/lossless/float8_decode.cu
    codec/lossless/float8_encode.cu
    codec/lossless/float_decode.cu
    codec/lossless/float_encode.cu
    codec/lossless/plane_decode.cu
    codec/lossless/plane_encode.cu
    codec/raw.cu
    codec/run_gpu.cu
    codec/video/steps.cu
    core/gpu.cpp
    core/strided.cu
    link/block_copy.cu
    link/bridge.cu
  WITHOUT_CUDA
    codec/calibrated/kernels_absent.cpp
    codec/run_gpu_absent.cpp
    codec/video/steps_absent.cpp
    core/gpu_absent.cpp
    link/kernels_absent.cpp)
# These are compiled once for each instruction set.
set(cpu_kernels codec/cpu_kernels.cpp codec/bounded/cpu.cpp)

if("attention" IN_LIST widelane_components)
  widelane_sources(
    ALWAYS
      attention/cache.cpp
      attention/on_cpu.cpp
      attention/on_gpu.cpp
    WITH_CUDA attention/kernels.cu
    WITHOUT_CUDA attention/kernels_absent.cpp)
  list(APPEND cpu_kernels attention/cpu.cpp)
endif()

if("collectives" IN_LIST widelane_components)
  widelane_sources(
    ALWAYS
      collectives/communicator.cpp
      collectives/gpu_carrier.cpp
      collectives/group.cpp
      collectives/host_carrier.cpp
      collectives/lane.cpp
      collectives/reduce.cpp
      collectives/schedule.cpp
      collectives/shared_memory.cpp
      collectives/watchdog.cpp
    WITH_CUDA collectives/direct.cu collectives/kernels.cu
    WITHOUT_CUDA collectives/kernels_absent.cpp)
endif()

# The codecs calibrated and video are part of the frame format, so core knows them. Their components
# add what needs another package: reading a profile, and the HEVC back ends.
if("calibrated" IN_LIST widelane_components)
  widelane_sources(ALWAYS format/json_values.cpp)
  target_link_libraries(widelane_objects PRIVATE nlohmann_json::nlohmann_json)
else()
  widelane_sources(ALWAYS format/json_values_absent.cpp)
endif()

if("video" IN_LIST widelane_components)
  widelane_sources(ALWAYS
    codec/video/nvdec.cpp
    codec/video/nvenc.cpp
    codec/video/nvenc_session.cpp)
  target_include_directories(widelane_settings SYSTEM INTERFACE ${WIDELANE_NVCODEC_INCLUDE})
  if(WIDELANE_FFMPEG)
    add_subdirectory(codec/video/ffmpeg)
  endif()
else()
  widelane_sources(ALWAYS codec/video/engines_absent.cpp)
endif()

if("files" IN_LIST widelane_components)
  widelane_sources(ALWAYS
    files/archive.cpp
    files/codec_choice.cpp
    files/detect.cpp
    files/input_file.cpp
    files/inspect.cpp
    files/interrupt.cpp
    files/layout.cpp
    files/model_folder.cpp
    files/npy.cpp
    files/output_file.cpp
    files/output_folder.cpp
    files/overwrite.cpp
    files/pack.cpp
    files/pack_reader.cpp
    files/pack_record.cpp
    files/pack_writer.cpp
    files/parallel_read.cpp
    files/permissions.cpp
    files/piece.cpp
    files/plain_archive.cpp
    files/python_literal.cpp
    files/record_content.cpp
    files/report.cpp
    files/safetensors.cpp
    files/shard_index.cpp
    files/tensor_file.cpp
    files/unpack.cpp
    files/zip_directory.cpp
    files/zip_reader.cpp
    files/zip_writer.cpp)
  target_include_directories(widelane_settings SYSTEM INTERFACE ${WIDELANE_ZLIB_INCLUDE})
  target_link_libraries(widelane_settings INTERFACE ${WIDELANE_ZLIB})
endif()

if("plan" IN_LIST widelane_components)
  widelane_sources(ALWAYS
    core/json.cpp
    plan/batching.cpp
    plan/calls.cpp
    plan/cards.cpp
    plan/chart.cpp
    plan/checkpoint.cpp
    plan/codec_costs.cpp
    plan/config.cpp
    plan/config_fields.cpp
    plan/families.cpp
    plan/family_fields.cpp
    plan/fetching.cpp
    plan/gguf.cpp
    plan/gguf_header.cpp
    plan/links.cpp
    plan/machine.cpp
    plan/machine_file.cpp
    plan/machine_options.cpp
    plan/measured.cpp
    plan/model.cpp
    plan/module_patterns.cpp
    plan/offloading.cpp
    plan/outline.cpp
    plan/quantisation.cpp
    plan/question.cpp
    plan/reading.cpp
    plan/roofline.cpp
    plan/split.cpp
    plan/split_layers.cpp
    plan/split_streaming.cpp
    plan/splitting.cpp
    plan/tensor_parallel.cpp
    plan/topics.cpp
    plan/tuner.cpp
    plan/workload.cpp
    probe/diagnosis.cpp
    probe/inventory.cpp
    probe/measure.cpp
    probe/probe.cpp
    probe/sample.cpp)
endif()

if("store" IN_LIST widelane_components)
  widelane_sources(ALWAYS
    store/chunk.cpp
    store/chunk_loader.cpp
    store/clear_log.cpp
    store/counters.cpp
    store/disk_tier.cpp
    store/finding.cpp
    store/folder.cpp
    store/index.cpp
    store/journal.cpp
    store/keys.cpp
    store/loading.cpp
    store/memory_tier.cpp
    store/mirror.cpp
    store/notes.cpp
    store/openssl.cpp
    store/passwords.cpp
    store/pending_file.cpp
    store/pool_tier.cpp
    store/replay.cpp
    store/request_queue.cpp
    store/saving.cpp
    store/speeds.cpp
    store/state.cpp
    store/store.cpp
    store/tier.cpp
    store/trace.cpp
    store/upkeep.cpp
    store/valkey/address.cpp
    store/valkey/cluster.cpp
    store/valkey/connection.cpp
    store/valkey/socket.cpp
    store/valkey/valkey.cpp
    store/writer.cpp)
  target_include_directories(widelane_settings SYSTEM INTERFACE ${WIDELANE_HIREDIS_INCLUDE} ${OPENSSL_INCLUDE_DIR})
  target_link_libraries(widelane_settings INTERFACE ${WIDELANE_HIREDIS})
endif()

set_source_files_properties(files/zip_reader.cpp files/zip_writer.cpp PROPERTIES COMPILE_DEFINITIONS ZLIB_CONST)
# GCC 12 sees an overlapping copy in "text" + std::string, where there is none.
set_source_files_properties(plan/split_layers.cpp plan/split_streaming.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
set_source_files_properties(codec/video/software_module.cpp PROPERTIES
  COMPILE_DEFINITIONS WIDELANE_LIBRARY_FOLDER="${CMAKE_INSTALL_LIBDIR}")
set_source_files_properties(codec/video/executor.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-math-errno")

if(WIDELANE_HAS_CUDA)
  list(JOIN CMAKE_CUDA_ARCHITECTURES "," gpus)
  set_source_files_properties(core/gpu.cpp PROPERTIES COMPILE_DEFINITIONS WIDELANE_GPUS="${gpus}")
  target_compile_options(widelane_objects PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
  # Only the encoder divides or takes roots, and it need not be exact.
  set_source_files_properties(codec/calibrated/kernels.cu codec/fixed/kernels.cu PROPERTIES COMPILE_OPTIONS "--prec-div=false;--prec-sqrt=false")
  target_link_libraries(widelane_settings INTERFACE CUDA::cudart_static)
endif()
set(objects $<TARGET_OBJECTS:widelane_objects>)

# The format fixes each rounding of the decoder, so nothing may be fused but in attention.
set_source_files_properties(attention/cpu.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
# Without AVX2, scheduling attention's kernels takes ten times as long as the rest of compiling them.
set_property(SOURCE attention/cpu.cpp APPEND PROPERTY COMPILE_OPTIONS
  $<$<AND:$<CXX_COMPILER_ID:GNU>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,widelane_baseline>>:-fno-schedule-insns>)
macro(widelane_cpu_kernels level)
  add_library(widelane_${level} OBJECT ${cpu_kernels})
  target_compile_definitions(widelane_${level} PRIVATE WL_LEVEL=${level})
  target_compile_options(widelane_${level} PRIVATE -ffp-contract=off -fno-math-errno -fno-trapping-math -Wno-psabi ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-fschedule-insns -fsched-pressure>) # Lanes outnumber the registers.
  if(CMAKE_CXX_FLAGS MATCHES "sanitize=address")
    # Instrumented and inlined in full, these take a quarter of an hour to compile.
    target_compile_definitions(widelane_${level} PRIVATE always_inline=unused)
  endif()
  target_link_libraries(widelane_${level} PRIVATE widelane_settings)
  list(APPEND objects $<TARGET_OBJECTS:widelane_${level}>)
endmacro()
widelane_cpu_kernels(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  widelane_cpu_kernels(avx2 -mavx2 -mf16c -mfma -mbmi2 -mpopcnt)
  widelane_cpu_kernels(avx512 -mavx512bw -mavx512dq -mavx512vl -mfma -mbmi2 -mpopcnt -mprefer-vector-width=512)
  # Only a CPU without AVX2 runs the baseline. Inlined in full, it would take longer to compile than
  # both other levels together.
  target_compile_definitions(widelane_baseline PRIVATE always_inline=unused)
  target_compile_options(widelane_baseline PRIVATE $<$<CONFIG:Release>:-O2>)
endif()

add_library(widelane_core STATIC ${objects})
target_link_libraries(widelane_core PUBLIC widelane_settings)

add_library(widelane SHARED ${objects})
target_include_directories(widelane PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(widelane PRIVATE $<BUILD_INTERFACE:widelane_settings>)
# The process may hold another CUDA runtime. Ours must not meet it.
target_link_options(widelane PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(widelane_core widelane PROPERTIES LINKER_LANGUAGE CXX)
if(TARGET widelane_ffmpeg)
  add_dependencies(widelane_core widelane_ffmpeg)
  add_dependencies(widelane widelane_ffmpeg)
endif()
