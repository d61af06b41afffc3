// The defaults of a build with ThreadSanitizer, and what it must be told about CAF and OpenMP.
//
// Their libraries are not instrumented, so the sanitizer cannot see the atomics by which a mailbox hands over a
// message, an actor is let go, or a parallel region starts and ends. These functions take the place of theirs, state
// that ordering, and call them.

#include <caf/blocking_actor.hpp>
#include <caf/detail/sync_request_bouncer.hpp>
#include <caf/scheduled_actor.hpp>
#include <dlfcn.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the sanitizer's names.
extern "C" {

void __tsan_acquire(void* address);
void __tsan_release(void* address);

// A status of its own, since tests expect 1 of a failed job.
const char* __tsan_default_options() { return "exitcode=66:halt_on_error=1:ignore_noninstrumented_modules=1"; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace {

template <class Function>
Function* original(const char* symbol) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_NEXT, symbol));
}

}  // namespace

// UCX probes a peer by reading into the very iovec that describes the read. The sanitizer's own wrapper would follow
// that iovec afterwards, and crash whenever the peer has the address mapped.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved.
extern "C" ssize_t process_vm_readv(pid_t pid, const iovec* local, unsigned long local_count, const iovec* remote,
                                    unsigned long remote_count, unsigned long flags) noexcept {
  return ::syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}

// NOLINTNEXTLINE(readability-identifier-naming): OpenMP's name.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  static auto* const next = original<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
  // Two points of meeting, so that the threads of one region are not ordered among themselves.
  struct Region {
    void (*body)(void*);
    void* data;
    char start = 0, end = 0;
  } region{body, data};
  const auto run = [](void* address) {
    auto* shared = static_cast<Region*>(address);
    __tsan_acquire(&shared->start);
    shared->body(shared->data);
    __tsan_release(&shared->end);
  };
  __tsan_release(&region.start);
  next(run, &region, threads, flags);
  __tsan_acquire(&region.end);
}

namespace caf {

void scheduled_actor::enqueue(mailbox_element_ptr ptr, execution_unit* eu) {
  static auto* const next = original<void(scheduled_actor*, mailbox_element_ptr, execution_unit*)>(
      "_ZN3caf15scheduled_actor7enqueueESt10unique_ptrINS_15mailbox_elementENS_6detail8disposerEEPNS_14execution_"
      "unitE");
  __tsan_release(ptr.get());
  next(this, std::move(ptr), eu);
}

invoke_message_result scheduled_actor::consume(mailbox_element& x) {
  static auto* const next = original<invoke_message_result(scheduled_actor*, mailbox_element&)>(
      "_ZN3caf15scheduled_actor7consumeERNS_15mailbox_elementE");
  __tsan_acquire(&x);
  return next(this, x);
}

void blocking_actor::enqueue(mailbox_element_ptr ptr, execution_unit* eu) {
  static auto* const next = original<void(blocking_actor*, mailbox_element_ptr, execution_unit*)>(
      "_ZN3caf14blocking_actor7enqueueESt10unique_ptrINS_15mailbox_elementENS_6detail8disposerEEPNS_14execution_unitE");
  __tsan_release(ptr.get());
  next(this, std::move(ptr), eu);
}

intrusive::task_result blocking_actor::mailbox_visitor::operator()(mailbox_element& x) {
  static auto* const next = original<intrusive::task_result(mailbox_visitor*, mailbox_element&)>(
      "_ZN3caf14blocking_actor15mailbox_visitorclERNS_15mailbox_elementE");
  __tsan_acquire(&x);
  return next(this, x);
}

/// Gets each message that an ending actor has left unread.
void detail::sync_request_bouncer::operator()(const mailbox_element& e) const {
  static auto* const next = original<void(const sync_request_bouncer*, const mailbox_element&)>(
      "_ZNK3caf6detail20sync_request_bouncerclERKNS_15mailbox_elementE");
  __tsan_acquire(const_cast<mailbox_element*>(&e));
  next(this, e);
}

void intrusive_ptr_release(actor_control_block* x) {
  static auto* const next =
      original<void(actor_control_block*)>("_ZN3caf21intrusive_ptr_releaseEPNS_19actor_control_blockE");
  __tsan_release(x);
  // All but the last reference go here, so that the last is sure to come after them.
  for (std::size_t count = x->strong_refs; count > 1;) {
    if (x->strong_refs.compare_exchange_weak(count, count - 1)) return;
  }
  __tsan_acquire(x);
  next(x);
}

}  // namespace caf
