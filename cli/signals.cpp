#include "signals.hpp"

#include <atomic>
#include <csignal>
#include <initializer_list>

#include "files/interrupt.hpp"

namespace widelane::cli {
namespace {

std::atomic<int> received{0};

void on_signal(int signal) {
  received = signal;
  files::interrupt();
}

}  // namespace

void unwind_on_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;  // As nohup asks.
    // Without SA_RESTART, a write that is blocked on a pipe returns and sees the interrupt.
    action = {};
    action.sa_handler = on_signal;
    sigaction(signal, &action, nullptr);
  }
  std::signal(SIGXFSZ, SIG_IGN);
}

void die_if_signalled() {
  if (received == 0) return;
  std::signal(received, SIG_DFL);
  std::raise(received);
}

}  // namespace widelane::cli
