// All the components of Widelane that are installed.
#pragma once

#include "widelane/batch.hpp"
#include "widelane/buffer.hpp"
#include "widelane/calibrated.hpp"
#include "widelane/checksum.hpp"
#include "widelane/codec.hpp"
#include "widelane/error.hpp"
#include "widelane/frame.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/link.hpp"
#include "widelane/memory.hpp"
#include "widelane/paged.hpp"
#include "widelane/tensor.hpp"
#include "widelane/transfer.hpp"
#include "widelane/units.hpp"
#include "widelane/video.hpp"

#if __has_include("widelane/attention.hpp")
#include "widelane/attention.hpp"
#endif
#if __has_include("widelane/collectives.hpp")
#include "widelane/collectives.hpp"
#endif
#if __has_include("widelane/files.hpp")
#include "widelane/files.hpp"
#endif
#if __has_include("widelane/plan.hpp")
#include "widelane/plan.hpp"
#endif
#if __has_include("widelane/store.hpp")
#include "widelane/pool.hpp"
#include "widelane/store.hpp"
#endif
