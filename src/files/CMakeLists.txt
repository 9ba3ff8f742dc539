# Tensor files and packs. Only the command uses them, so the library needs no zlib.
# Static, because the command ships in a wheel that may rely on nothing else being installed.
find_path(WIDELANE_ZLIB_INCLUDE zlib.h REQUIRED)
find_library(WIDELANE_ZLIB libz.a REQUIRED)

add_library(widelane_files STATIC
  archive.cpp
  codec_choice.cpp
  detect.cpp
  input_file.cpp
  inspect.cpp
  interrupt.cpp
  layout.cpp
  npy.cpp
  output_file.cpp
  output_folder.cpp
  overwrite.cpp
  pack.cpp
  pack_reader.cpp
  pack_record.cpp
  pack_writer.cpp
  permissions.cpp
  piece.cpp
  plain_archive.cpp
  python_literal.cpp
  report.cpp
  safetensors.cpp
  shard_index.cpp
  tensor_file.cpp
  unpack.cpp
  zip_directory.cpp
  zip_reader.cpp
  zip_writer.cpp)
target_compile_definitions(widelane_files PRIVATE ZLIB_CONST)
target_include_directories(widelane_files SYSTEM PRIVATE ${WIDELANE_ZLIB_INCLUDE})
target_link_libraries(widelane_files
  PUBLIC widelane_core
  PRIVATE ${WIDELANE_ZLIB})
