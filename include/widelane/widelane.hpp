// All of Widelane.
#pragma once

#include "widelane/batch.hpp"
#include "widelane/calibrated.hpp"
#include "widelane/codec.hpp"
#include "widelane/error.hpp"
#include "widelane/frame.hpp"
#include "widelane/link.hpp"
#include "widelane/tensor.hpp"
#include "widelane/video.hpp"
