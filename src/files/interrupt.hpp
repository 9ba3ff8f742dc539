// Stopping file work by an exception, so that destructors remove what was half written.
#pragma once

namespace widelane::files {

/// Makes every later read and write throw. A signal handler may call it.
void interrupt();

/// Throws an Error if interrupt() has been called.
void check_interrupt();

}  // namespace widelane::files
