// Ending on a signal without leaving a temporary file behind.
#pragma once

namespace widelane::cli {

/// From now on SIGINT, SIGTERM and SIGHUP make the file layer throw, and a file-size limit is a
/// write error.
void unwind_on_signals();

/// If one of those signals has arrived, ends the process by it, as the shell expects.
void die_if_signalled();

}  // namespace widelane::cli
