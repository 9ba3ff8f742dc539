// All of Widelane.
#pragma once

#include "widelane/attention.hpp"
#include "widelane/batch.hpp"
#include "widelane/buffer.hpp"
#include "widelane/calibrated.hpp"
#include "widelane/codec.hpp"
#include "widelane/error.hpp"
#include "widelane/frame.hpp"
#include "widelane/interrupt.hpp"
#include "widelane/link.hpp"
#include "widelane/paged.hpp"
#include "widelane/plan.hpp"
#include "widelane/pool.hpp"
#include "widelane/store.hpp"
#include "widelane/tensor.hpp"
#include "widelane/units.hpp"
#include "widelane/video.hpp"
