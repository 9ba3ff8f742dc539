# Finds a CUDA compiler as WIDELANE_CUDA asks, turns the language on, and sets WIDELANE_HAS_CUDA.

# Sets `result` to the first nvcc that can build for sm_120: the machine's, else the one in NVIDIA's
# PyPI packages. Those are in a site-packages folder, which pip's builds put on the prefix path.
function(widelane_find_nvcc result)
  cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST folders)
  list(APPEND folders /usr/local/cuda/bin)
  file(GLOB site_packages
    "$ENV{VIRTUAL_ENV}/lib/python3*/site-packages"
    "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages")
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH site_packages)
    list(APPEND folders "${prefix}/nvidia/cu13/bin")
  endforeach()
  foreach(folder IN LISTS folders)
    execute_process(COMMAND "${folder}/nvcc" --version OUTPUT_VARIABLE banner ERROR_QUIET)
    if(banner MATCHES "release ([0-9]+\\.[0-9]+)")
      if(CMAKE_MATCH_1 VERSION_GREATER_EQUAL 12.8)
        set(${result} "${folder}/nvcc" PARENT_SCOPE)
        return()
      endif()
    endif()
  endforeach()
endfunction()

# Sets `result` to the CUDA architectures to build for. Unless they are named, pip builds for the
# cards that are present. Plain CMake builds for all that Widelane supports. So does pip where it
# sees no card, as while a container image is built, because the result may then run anywhere.
function(widelane_choose_gpus result)
  set(gpus "${CMAKE_CUDA_ARCHITECTURES}")
  if(NOT gpus)
    set(gpus "$ENV{CUDAARCHS}")
  endif()
  if(NOT gpus AND SKBUILD)
    execute_process(COMMAND bash "${PROJECT_SOURCE_DIR}/scripts/gpu-architectures"
      OUTPUT_VARIABLE gpus OUTPUT_STRIP_TRAILING_WHITESPACE)
    string(REGEX MATCH "^[0-9;]+$" gpus "${gpus}")
  endif()
  if(NOT gpus OR gpus STREQUAL "all")
    # sm_80 code also runs on sm_86 and sm_89; its PTX covers cards that are not listed.
    set(gpus 80 90-real 100-real 120-real)
  endif()
  set(${result} "${gpus}" PARENT_SCOPE)
endfunction()

set(WIDELANE_HAS_CUDA OFF)
if(WIDELANE_CUDA AND NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  widelane_find_nvcc(widelane_nvcc)
  if(widelane_nvcc)
    set(CMAKE_CUDA_COMPILER "${widelane_nvcc}" CACHE FILEPATH "CUDA compiler" FORCE)
  elseif(NOT WIDELANE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR
      "WIDELANE_CUDA is on, but there is no nvcc of version 12.8 or later on PATH, in "
      "/usr/local/cuda, or from the PyPI package nvidia-cuda-nvcc. See docs/building.md.")
  endif()
endif()

if(WIDELANE_CUDA AND (CMAKE_CUDA_COMPILER OR DEFINED ENV{CUDACXX}))
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    message(FATAL_ERROR
      "The GPU back end needs CMake 3.25.2 or later, for C++20 in CUDA, and this is "
      "${CMAKE_VERSION}. Run `pip install cmake`, or pass -DWIDELANE_CUDA=OFF.")
  endif()
  # The choice is not cached, so that a build folder follows a change of cards.
  widelane_choose_gpus(CMAKE_CUDA_ARCHITECTURES)
  message(STATUS "Widelane CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(widelane_nvcc "${CMAKE_CUDA_COMPILER}")
  if(NOT widelane_nvcc)
    set(widelane_nvcc "$ENV{CUDACXX}")
  endif()
  cmake_path(GET widelane_nvcc PARENT_PATH widelane_nvcc_folder)
  cmake_path(GET widelane_nvcc_folder PARENT_PATH widelane_toolkit)
  if(widelane_toolkit MATCHES "/nvidia/cu[0-9]+$")
    # The PyPI packages keep the runtime in lib, without a libcudart.so, while their nvcc looks in
    # lib64. Left alone, CMake finds no runtime, or that of an older toolkit.
    set(widelane_runtime "${widelane_toolkit}/lib")
    string(APPEND CMAKE_CUDA_FLAGS_INIT " \"-L${widelane_runtime}\"")
    add_link_options("-L${widelane_runtime}")
    file(GLOB widelane_cudart "${widelane_runtime}/libcudart.so.*")
    set(CUDA_CUDART "${widelane_cudart}" CACHE FILEPATH "")
    set(CUDA_cudart_LIBRARY "${widelane_cudart}" CACHE FILEPATH "")
    set(CUDA_cudart_static_LIBRARY "${widelane_runtime}/libcudart_static.a" CACHE FILEPATH "")
  endif()
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  set(WIDELANE_HAS_CUDA ON)
endif()
message(STATUS "Widelane GPU back end: ${WIDELANE_HAS_CUDA}")
